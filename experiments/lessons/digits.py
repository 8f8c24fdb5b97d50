"""A tuned RBF SVM beats a linear model on digits. Its support vectors are the doubtful ones."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.lessons import panels, run
from jaxkern.estimators import SVC, GradientSearchCV


def lesson(small):
    X, y = load_digits(n_class=3 if small else 10, return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    grid = {"svc__C": np.logspace(-1, 3, 5), "svc__gamma": np.logspace(-4, 0, 5)}
    machine = SVC(decision_function_shape="ovo")
    search = GradientSearchCV(make_pipeline(StandardScaler(), machine), grid, cv=5).fit(X, y)
    linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(X, y)
    ours, theirs = (model.score(X_test, y_test) for model in (search, linear))
    scores = f"RBF SVM {ours:.1%}, logistic regression {theirs:.1%}"
    print(f"Test accuracy: {scores}")

    # Each support vector's margin over the closest of its rivals.
    support = search.best_estimator_[-1].support_
    first, second = np.triu_indices(len(search.classes_), 1)
    own = y[support, None]
    side = 1.0 * (first == own) - (second == own)
    margins = np.where(side == 0, np.inf, side * search.decision_function(X[support]))
    rivals = (first + second)[margins.argmin(1)] - y[support]

    figure, axes = panels(3, 8, (1.15, 1.45))
    for at, ax in zip(np.argsort(margins.min(1)), axes.flat, strict=False):
        ax.imshow(X[support[at]].reshape(8, 8), cmap="gray_r")
        ax.set_title(f"{y[support[at]]}, like {rivals[at]}", fontsize="small")
        ax.set(xticks=[], yticks=[])
    figure.suptitle(f"The most ambiguous support vectors ({scores})")
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
