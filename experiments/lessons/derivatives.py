"""A process can learn from slopes as well as values, since JAX differentiates its kernel."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from experiments.lessons import panels, run


class WithSlopes(jk.Kernel):
    """The covariance of f and its slope. A row is (x, 0) for a value, and (x, 1) for a slope."""

    kernel: jk.Kernel

    def pair(self, x, z):
        def observed(function, row):
            value, slope = jax.jvp(function, (row[:1],), (jnp.ones_like(row[:1]),))
            return jnp.where(row[1] == 1, slope, value)

        return observed(lambda a: observed(lambda b: self.kernel.pair(a, b), z), x)


def truth(x):
    return np.sin(3 * x) + x / 2


def lesson(small):
    x, line = np.array([-2.8, -1.9, -0.7, 0.2, 1.4, 2.1, 2.9]), np.linspace(-3, 3, 200)
    values, slopes = np.c_[x, 0 * x], np.c_[x, 0 * x + 1]
    observations = {
        "values": (values, truth(x)),
        "values and slopes": (np.r_[values, slopes], np.r_[truth(x), 3 * np.cos(3 * x) + 0.5]),
    }
    model = jk.GaussianProcess(WithSlopes(jk.RBF(length_scale=0.7)), noise=1e-6)
    figure, axes = panels(1, 2, size=(4.5, 3.2), sharey=True)
    for ax, (name, (X, y)) in zip(axes, observations.items(), strict=True):
        # A constant mean would be added to the slopes too.
        fitted = jk.tune(model, X, y, fixed=["mean", "noise"]).fitted
        queries = np.c_[line, 0 * line]
        mean, deviation = fitted.predict(queries), np.sqrt(fitted.variance(queries))
        print(f"{name}: RMSE {np.sqrt(np.mean((mean - truth(line)) ** 2)):.4f}")
        ax.fill_between(line, mean - 2 * deviation, mean + 2 * deviation, alpha=0.25)
        ax.plot(line, mean, label="mean")
        ax.plot(line, truth(line), "k:", label="truth")
        ax.plot(x, truth(x), "ko")
        ax.set(title=f"From {name}", xlabel="x")
    axes[0].legend()
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
