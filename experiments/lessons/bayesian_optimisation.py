"""When each trial is costly, a process of the trials so far knows where to try next."""

import jax
import numpy as np
import optuna
from jax.scipy.stats import norm

import jaxkern as jk
from experiments.lessons import panels, run

FIRST_TRIALS, TUNING_PERIOD, CANDIDATES = 5, 5, 1000


def branin(X):
    """On the unit square, and less its least value, which it takes at three points."""
    a, b = 15 * X[..., 0] - 5, 15 * X[..., 1]
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * (np.cos(a) + 1)


# Each takes the fit as an argument, and so compiles once for all the trials.
@jax.jit
def expected_improvement(fit, candidates, best, seed):
    deviation = (fit.variance(candidates) + 1e-12) ** 0.5
    z = (best - fit.predict(candidates)) / deviation
    return deviation * (z * norm.cdf(z) + norm.pdf(z))


@jax.jit
def thompson_sampling(fit, candidates, best, seed):
    return -fit.sample_functions(seed)(candidates)[0]


def by_process(acquisition, trials, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((FIRST_TRIALS, 2))
    y = branin(X)
    while len(y) < trials:
        if len(y) % TUNING_PERIOD == 0:
            fitted = jk.tune(jk.GaussianProcess(jk.Matern(2.5)), X, y, ard=True).fitted
        candidates = rng.random((CANDIDATES, 2))
        merits = acquisition(fitted, candidates, y.min(), rng.integers(2**31))
        X = np.vstack([X, candidates[merits.argmax()]])
        y = np.append(y, branin(X[-1]))
        fitted = fitted.update(X[-1:], y[-1:])
    return X


def by_optuna(trials, seed):
    def loss(trial):
        return branin(np.array([trial.suggest_float(name, 0, 1) for name in "ab"]))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=FIRST_TRIALS, seed=seed)
    study = optuna.create_study(sampler=sampler)
    study.optimize(loss, trials)
    return np.array([[trial.params[name] for name in "ab"] for trial in study.trials])


def lesson(small):
    trials, seeds = (8, range(1)) if small else (40, range(3))
    runs = {
        "expected improvement": [by_process(expected_improvement, trials, s) for s in seeds],
        "Thompson sampling": [by_process(thompson_sampling, trials, s) for s in seeds],
        "Optuna's TPE": [by_optuna(trials, s) for s in seeds],
        "random search": [np.random.default_rng(s).random((trials, 2)) for s in seeds],
    }
    figure, (race, square) = panels(1, 2, (5, 4))
    for (name, points), shade, dashes in zip(
        runs.items(), jk.plot.COLOURS, ["-", "--", ":", "-."], strict=False
    ):
        regret = np.median(np.minimum.accumulate(branin(np.array(points)), axis=1), axis=0)
        race.step(np.arange(trials) + 1, regret, dashes, where="post", color=shade, label=name)
        print(f"{name}: {regret[-1]:.3f} above the minimum after {trials} trials")
    race.set(yscale="log", xlabel="trials", ylabel="best value above the minimum, median")
    race.legend(fontsize="small")
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 100)] * 2), axis=-1)
    square.contourf(*grid.T, np.log1p(branin(grid)).T, 12, cmap="Greys_r", alpha=0.6)
    square.plot(*runs["expected improvement"][0].T, "o", color=jk.plot.COLOURS[0])
    square.set(title="Where expected improvement looked", xlabel="$x_1$", ylabel="$x_2$")
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
