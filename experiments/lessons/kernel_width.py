"""Too small a γ underfits, and too large a one draws islands. So does an unscaled feature."""

import numpy as np
from sklearn.datasets import make_moons
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import jaxkern as jk
from experiments.lessons import panels, run
from jaxkern.estimators import SVC


def lesson(small):
    X, y = make_moons(150, noise=0.25, random_state=2)
    X = scale(X)
    cases = {f"γ = {gamma}": (SVC(gamma=gamma), X) for gamma in (0.1, 1, 60)}
    cases["γ = 1, $x_2$ times 20"] = SVC(gamma=1), X * [1, 20]
    cases["the same, standardised"] = make_pipeline(StandardScaler(), SVC(gamma=1)), X * [1, 20]
    figure, axes = panels(2, 3, (3.8, 3.5))
    for (name, (model, rows)), ax in zip(cases.items(), axes.flat, strict=False):
        trained = model.fit(rows, y).score(rows, y)
        held_out = cross_val_score(model, rows, y).mean()
        scores = f"training {trained:.0%}, cross-validation {held_out:.0%}"
        print(f"{name}: {scores}")
        jk.plot.decision_boundary(model, rows, y, colorbar=False, ax=ax).set_title(
            f"{name}\n{scores}", fontsize="medium"
        )
        ax.get_legend().set_visible(ax is axes[0, 0])
    gammas = np.logspace(-2, 3, 3 if small else 16)
    jk.plot.validation_curve(SVC(), X, y, gammas, ax=axes[1, 2]).set_xlabel("γ")
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
