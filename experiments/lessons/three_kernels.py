"""One SVM draws very different boundaries, depending on its kernel."""

import numpy as np
from sklearn.datasets import make_circles, make_moons
from sklearn.preprocessing import scale

import jaxkern as jk
from experiments.lessons import panels, run


def lesson(small):
    square = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    sets = {
        "rings": make_circles(300, noise=0.1, factor=0.45, random_state=0),
        "moons": make_moons(300, noise=0.17, random_state=0),
        "XOR": (square, (square.prod(1) > 0).astype(int)),
    }
    kernels = {"linear": jk.Linear(), "cubic": jk.Polynomial(3, coef0=1), "RBF": jk.RBF()}
    figure, axes = panels(3, 3, (3.6, 3.3))
    for (name, (X, y)), row in zip(sets.items(), axes, strict=True):
        X = scale(X)
        for (label, kernel), ax in zip(kernels.items(), row, strict=True):
            fitted = jk.SVMClassifier(kernel, C=3).fit(X[:150], y[:150])
            title = f"{name}, {label}: {np.mean(fitted.predict(X[150:]) == y[150:]):.0%} on test"
            print(title)
            jk.plot.decision_boundary(fitted, X[:150], y[:150], colorbar=False, ax=ax)
            ax.set_title(title)
            ax.get_legend().set_visible(ax is axes[0, 0])
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
