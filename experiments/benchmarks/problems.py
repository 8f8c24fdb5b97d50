"""Search problems drawn at random: a model, a data set, something untidy in it, and a scorer."""

from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from experiments.benchmarks.datasets import Split

COUNT, TEST_ROWS = 240, 2000
ROWS = {50: 0.13, 100: 0.2, 200: 0.22, 400: 0.2, 800: 0.14, 1500: 0.07, 3000: 0.04}
"""Each number of training rows, and how often it is drawn."""
GRIDS = {
    "KernelRidge": {"alpha": np.logspace(-6, 1, 8), "gamma": np.logspace(-3, 2, 6)},
    "SVC": {"C": np.logspace(-1, 3, 5), "gamma": np.logspace(-3, 1, 5)},
    "SVR": {"C": np.logspace(-1, 2, 4), "gamma": np.logspace(-3, 1, 5), "epsilon": [0.03, 0.3]},
}
FOR_NUMBERS = [
    "r2",
    "r2",
    "neg_mean_squared_error",
    "neg_root_mean_squared_error",
    "neg_mean_absolute_error",
    "neg_median_absolute_error",
]
FOR_CLASSES = ["accuracy", "accuracy", "balanced_accuracy", "f1_macro"]
FOR_TWO_CLASSES = [*FOR_CLASSES, "f1", "f1", "roc_auc", "average_precision"]


class Problem(NamedTuple):
    number: int
    model: str
    source: str
    untidiness: str
    scoring: str
    split: Split

    def __str__(self):
        return f"{self.model}, {self.source}, {len(self.split.y):,} rows, {self.untidiness}"

    @property
    def grid(self):
        return {f"model__{name}": values for name, values in GRIDS[self.model].items()}

    def pipeline(self, kind):
        return Pipeline([("scale", StandardScaler()), ("model", kind(kernel="rbf"))])

    def test_error(self, score):
        """A test score as an error: the RMSE for squared errors, or else the gap to perfection."""
        error = -score if self.scoring.startswith("neg_") else 1 - score
        return error**0.5 if self.scoring in ("r2", "neg_mean_squared_error") else error


def problems(library, numbers=range(COUNT)):
    """The even ones served to design the search, and the odd ones were held back."""
    for number in numbers:
        rng, model = np.random.default_rng(number), list(GRIDS)[number // 2 % len(GRIDS)]
        rows = rng.choice(list(ROWS), p=list(ROWS.values()))
        source, (X, y) = _source(library, model == "SVC", rows, rng)
        untidiness = rng.choice(["tidy", "tidy", *_UNTIDY])
        X, y = (X, y) if untidiness == "tidy" else _UNTIDY[untidiness](X.copy(), y, rows, rng)
        if model == "SVC":
            scorers = FOR_TWO_CLASSES if len(np.unique(y)) == 2 else FOR_CLASSES
        else:
            scorers, y = FOR_NUMBERS, (y - y[:rows].mean()) / y[:rows].std()
        split = Split(X[:rows], y[:rows], X[rows:], y[rows:])
        yield Problem(number, model, source, str(untidiness), str(rng.choice(scorers)), split)


def _source(library, classes, rows, rng):
    """Shuffled rows of a real set that is large enough, or as often generated ones."""
    seed = int(rng.integers(2**31))
    real = [
        (name, split)
        for name, split in library.splits(classes=classes, least=rows, most=rows, seed=seed)
        if split.X.shape[1] < 200 and not (classes and _smallest_class(split.y) < 5)
    ]
    if real and rng.random() < 0.5:
        name, (X, y, X_test, y_test) = real[rng.integers(len(real))]
        y = np.r_[y, y_test[:TEST_ROWS]]
        labels = np.unique(y, return_inverse=True)[1]
        return name, (np.r_[X, X_test[:TEST_ROWS]], labels if classes else y)
    generators = _CLASSES if classes else _NUMBERS
    name = str(rng.choice(list(generators)))
    return name, generators[name](rows + TEST_ROWS, rng, seed)


def _smallest_class(y):
    return np.unique(y, return_counts=True)[1].min()


def _ripple(rows, rng, seed):
    X, frequency = rng.uniform(-1, 1, (rows, 2)), rng.uniform(8, 30)
    ripple = np.sin(frequency * X[:, 0]) * np.sin(frequency / 2 * X[:, 1])
    return X, 2 * X[:, 0] + ripple / 2 + 0.05 * rng.normal(size=rows)


def _smooth(rows, rng, seed):
    X = rng.normal(size=(rows, 4))
    return X, X @ rng.normal(size=4) + 0.05 * X[:, 0] * X[:, 1] + 1e-3 * rng.normal(size=rows)


def _heavy_noise(rows, rng, seed):
    X = rng.normal(size=(rows, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] / 2 + 0.15 * rng.standard_t(2.5, rows)


def _steps(rows, rng, seed):
    X = rng.uniform(-1, 1, (rows, 3))
    return X, np.floor(3 * X[:, 0]) + 2 * (X[:, 1] > 0) + 0.2 * rng.normal(size=rows)


def _rare(rows, rng, seed):
    X = rng.normal(size=(rows, 3))
    risk = X[:, 0] + 0.6 * X[:, 1] ** 2 + rng.uniform(0.5, 1.8) * rng.normal(size=rows)
    return X, 1 * (risk > np.quantile(risk[:-TEST_ROWS], 0.88))


def _checkers(rows, rng, seed):
    X = rng.uniform(0, rng.integers(2, 6), (rows, 2))
    return X, (np.floor(X).sum(1).astype(int) + (rng.random(rows) < 0.05)) % 2


def _clusters(rows, rng, seed):
    shape = {"n_features": 12, "n_informative": 6, "n_classes": int(rng.integers(2, 5))}
    return datasets.make_classification(rows, **shape, flip_y=0.05, random_state=seed)


_NUMBERS = {
    "ripple": _ripple,
    "nearly linear": _smooth,
    "heavy noise": _heavy_noise,
    "steps": _steps,
    "friedman1": lambda rows, rng, seed: datasets.make_friedman1(rows, noise=1, random_state=seed),
    "friedman3": lambda rows, rng, seed: datasets.make_friedman3(
        rows, noise=0.1, random_state=seed
    ),
}
_CLASSES = {
    "rare class": _rare,
    "checkers": _checkers,
    "clusters": _clusters,
    "moons": lambda rows, rng, seed: datasets.make_moons(rows, noise=0.3, random_state=seed),
    "hastie": lambda rows, rng, seed: datasets.make_hastie_10_2(rows, random_state=seed),
}


def _one_wild_cell(X, y, rows, rng):
    X[rng.integers(rows), 0] = 9999 * X[:, 0].std()
    return X, y


def _heavy_tail(X, y, rows, rng):
    X[:, 0] = np.exp(2 * (X[:, 0] - X[:, 0].mean()) / X[:, 0].std()).clip(max=1e6)
    return X, y


def _noise_columns(X, y, rows, rng):
    return np.c_[X, rng.normal(size=(len(X), rng.choice([5, 20, 100])))], y


def _discrete_columns(X, y, rows, rng):
    half = X[:, ::2]
    X[:, ::2] = np.round(1.5 * (half - half.mean(0)) / (half.std(0) + 1e-12))
    return X, y


def _far_cluster(X, y, rows, rng):
    return X + 30 * X.std(0) * (rng.random((len(X), 1)) < 0.2), y


_UNTIDY = {
    "one wild cell": _one_wild_cell,
    "a heavy tail": _heavy_tail,
    "noise columns": _noise_columns,
    "discrete columns": _discrete_columns,
    "a far cluster": _far_cluster,
}
