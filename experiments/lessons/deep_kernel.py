"""A network inside a kernel finds the one direction that matters, by the leave-one-out loss."""

import equinox as eqx
import jax
import numpy as np
import optax

import jaxkern as jk
from experiments.lessons import panels, run


def sample(rows, seed):
    """Ten features, of which only the sum matters."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 10))
    return X, np.sin(X.sum(1) / 2) + 0.1 * rng.normal(size=rows)


def trained(model, X, y, count):
    params, rebuild = jk.unconstrain(model)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, count))

    @jax.jit
    def step(params, state):
        loss, slope = jax.value_and_grad(lambda params: jk.loo_loss(rebuild(params), X, y))(params)
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(params, updates), state, loss

    with jax.enable_x64(True):
        state, losses = optimizer.init(params), []
        for _ in range(count):
            params, state, loss = step(params, state)
            losses.append(float(loss))
    return rebuild(jax.device_get(params)), losses


def lesson(small):
    (X, y), (X_test, y_test) = sample(250, 0), sample(600, 1)
    plain = jk.tune(jk.Ridge(jk.RBF()), X, y)
    network = eqx.nn.MLP(10, 1, 4, 1, jax.nn.tanh, key=jax.random.key(0))
    deep, losses = trained(jk.Ridge(jk.Warped(jk.RBF(), network)), X, y, 10 if small else 200)

    figure, (left, middle, right) = panels(1, 3, (4, 3.2))
    fits = {"Tuned RBF": plain.fitted, "RBF on a network": deep.fit(X, y)}
    line = np.linspace(-10, 10, 200)
    for (name, fitted), ax in zip(fits.items(), (left, middle), strict=True):
        found = fitted.predict(X_test)
        title = f"{name}: test RMSE {np.sqrt(np.mean((found - y_test) ** 2)):.3f}"
        print(title)
        ax.plot(line, np.sin(line / 2), color="black", label="truth")
        ax.scatter(X_test.sum(1), found, 6, jk.plot.COLOURS[0], label="test predictions")
        ax.set(title=title, xlabel="sum of the features", ylabel="y", ylim=(-1.7, 1.9))
        ax.legend(fontsize="small", loc="upper left")
    right.plot(losses, color=jk.plot.COLOURS[0], label="RBF on a network")
    right.axhline(plain.loss, color=jk.plot.COLOURS[1], linestyle="--", label="tuned RBF")
    right.set(xlabel="Adam step", ylabel="leave-one-out loss", ylim=(0, 3 * plain.loss))
    right.legend(fontsize="small")
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
