"""A network inside a kernel learns where the target is busy, through the leave-one-out loss."""

import equinox as eqx
import jax
import numpy as np
import optax

import jaxkern as jk
from experiments.lessons import panels, run


def burst(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, rows)
    return x, np.sin(8 * np.tanh(4 * x)) + 0.15 * rng.normal(size=rows)


def trained(model, x, y, count):
    params, rebuild = jk.unconstrain(model)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, count))

    @jax.jit
    def step(params, state):
        loss, slope = jax.value_and_grad(lambda params: jk.loo_loss(rebuild(params), x, y))(params)
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(params, updates), state, loss

    with jax.enable_x64(True):
        state, losses = optimizer.init(params), []
        for _ in range(count):
            params, state, loss = step(params, state)
            losses.append(float(loss))
    return rebuild(jax.device_get(params)), losses


def lesson(small):
    (x, y), (x_test, y_test) = burst(200, 0), burst(2000, 1)
    plain = jk.tune(jk.Ridge(jk.RBF()), x, y)
    network = eqx.nn.MLP(1, 1, 16, 2, jax.nn.tanh, key=jax.random.key(0))
    start = jk.Ridge(jk.Warped(jk.RBF(100), network), alpha=0.1)
    deep, losses = trained(start, x, y, 10 if small else 600)

    figure, (left, middle, right) = panels(1, 3, (4, 3.2))
    for name, fitted, ax in [
        ("Tuned RBF", plain.fitted, left),
        ("RBF on a network", deep.fit(x, y), middle),
    ]:
        title = f"{name}: test RMSE {np.sqrt(np.mean((fitted.predict(x_test) - y_test) ** 2)):.3f}"
        print(title)
        jk.plot.regression(fitted, x, y, ax=ax).set(title=title, ylim=(-1.6, 1.6))
    right.plot(losses, color=jk.plot.COLOURS[0], label="RBF on a network")
    right.axhline(plain.loss, color=jk.plot.COLOURS[1], linestyle="--", label="tuned RBF")
    right.set(xlabel="Adam step", ylabel="leave-one-out loss", ylim=(0, 3 * plain.loss))
    right.legend(fontsize="small")
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
