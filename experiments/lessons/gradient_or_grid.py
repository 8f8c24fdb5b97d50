"""Three ways to choose γ and λ, and the test error that each would deliver if it stopped now."""

import itertools
import time

import numpy as np
import optuna
from sklearn.datasets import make_friedman1
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import scale

import jaxkern as jk
from experiments.lessons import panels, run


class Log(list):
    """Scores each point by five folds, and notes the time, the loss and the point."""

    def __init__(self, X, y):
        self.data, self.began = (X, y), time.perf_counter()

    def __call__(self, gamma, alpha):
        loss = -cross_val_score(KernelRidge(alpha, kernel="rbf", gamma=gamma), *self.data).mean()
        self.append((time.perf_counter() - self.began, loss, gamma, alpha))
        return loss


def by_grid(X, y, side):
    log = Log(X, y)
    for point in itertools.product(np.logspace(-3, 1, side), np.logspace(-6, 1, side)):
        log(*point)
    return log


def by_optuna(X, y, trials):
    def loss(trial):
        gamma = trial.suggest_float("gamma", 1e-3, 10, log=True)
        return log(gamma, trial.suggest_float("alpha", 1e-6, 10, log=True))

    log = Log(X, y)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(loss, trials)
    return log


def by_gradient(X, y, ard):
    jk.tune(jk.Ridge(jk.RBF()), X, y, ard=ard)  # Compiles.
    result = jk.tune(jk.Ridge(jk.RBF()), X, y, ard=ard)
    # A loss on more rows always counts for more.
    return result, [
        (r["seconds"], (-r["rows"], r["loss"]), r["kernel__gamma"], r["alpha"])
        for r in result.history
    ]


def lesson(small):
    rows = 150 if small else 1500
    X, y = (scale(part) for part in make_friedman1(2 * rows, 6, noise=1.0, random_state=0))
    (X, X_test), (y, y_test) = np.split(X, 2), np.split(y, 2)
    result, descent = by_gradient(X, y, ard=False)
    logs = {
        "gradient (compiled)": descent,
        "grid": by_grid(X, y, 2 if small else 8),
        "Optuna": by_optuna(X, y, 3 if small else 40),
        "gradient, a γ per feature": by_gradient(X, y, ard=True)[1],
    }
    figure, (race, surface) = panels(1, 2, (5.2, 3.8))
    for (name, log), shade, dashes in zip(
        logs.items(), jk.plot.COLOURS, ["-", "--", ":", "-."], strict=False
    ):
        leaders = itertools.accumulate(log, lambda best, row: min(best, row, key=lambda r: r[1]))
        fits = (jk.Ridge(jk.RBF(gamma), alpha).fit(X, y) for *_, gamma, alpha in leaders)
        errors = [root_mean_squared_error(y_test, fit.predict(X_test)) for fit in fits]
        race.step([row[0] for row in log], errors, dashes, where="post", color=shade, label=name)
        race.plot(log[-1][0], errors[-1], "o", color=shade)
        print(f"{name}: test RMSE {errors[-1]:.3f} after {log[-1][0]:.2f} s")
    race.set(xscale="log", xlabel="seconds", ylabel="test RMSE")
    race.legend(fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    points = 3 if small else 15
    grid = {"kernel__gamma": np.logspace(-3, 0, points), "alpha": np.logspace(-8, 1, points)}
    jk.plot.cv_surface(result, X, y, grid, ax=surface).set(xlabel="γ", ylabel="λ")
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
