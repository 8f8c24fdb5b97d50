"""Kernel ridge adds up one bump for each row, and λ decides how tall the bumps may grow."""

import numpy as np
from sklearn import linear_model

import jaxkern as jk
from experiments.lessons import panels, run


def lesson(small):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 7, 30)
    y = np.sin(x) + 0.25 * rng.normal(size=30)
    figure, axes = panels(2, 3, sharex=True)
    fitted = jk.Ridge(jk.RBF(1), alpha=0.5).fit(x, y)
    jk.plot.regression(fitted, x, y, bumps=True, ax=axes[0, 0]).set_title("A sum of bumps, λ = 0.5")

    process = jk.tune(jk.GaussianProcess(jk.RBF()), x, y)
    jk.plot.regression(process, x, y, ax=axes[0, 1]).set_title("A tuned Gaussian process")

    line = jk.Ridge(jk.Linear(), alpha=1, fit_intercept=True).fit(x, y)
    ordinary = linear_model.Ridge(alpha=1).fit(x[:, None], y).predict(x[:, None])
    print(f"The linear kernel is ordinary ridge, to {np.abs(line.predict(x) - ordinary).max():.0e}")
    jk.plot.regression(line, x, y, ax=axes[0, 2]).set_title("The linear kernel: ordinary ridge")

    for alpha, ax in zip((1e-5, 0.1, 10), axes[1], strict=True):
        model = jk.Ridge(jk.RBF(1), alpha)
        title = f"λ = {alpha:g}: leave-one-out MSE {jk.loo_loss(model, x, y):.2g}"
        print(title)
        jk.plot.regression(model.fit(x, y), x, y, ax=ax).set(title=title, ylim=(-2, 2))
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
