"""Benchmark data: from a folder, or else bundled with scikit-learn or generated."""

from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.preprocessing import StandardScaler, scale

MOST_CLASSES = 30


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def standardised(self):
        scaler = StandardScaler().fit(self.X)
        return self._replace(X=scaler.transform(self.X), X_test=scaler.transform(self.X_test))


class Library:
    """Data sets by name. One with few distinct whole numbers as targets is for classification."""

    def __init__(self, folder, names):
        self.sets = _read(folder) if folder else _built_in()
        if not self.sets or not set(names or ()) <= set(self.sets):
            raise SystemExit(f"No such data sets. Those found are {list(self.sets)}.")
        self.sets = {name: self.sets[name] for name in names or self.sets}

    def splits(self, *, classes, least=0, most=np.inf, seed=0, tested=0.2, raw=False):
        """Shuffled splits with `least` to `most` training rows, and a share `tested` to test.

        Regression targets are standardised, unless `raw`.
        """
        for name, (X, y) in self.sets.items():
            rows = int(min(most, len(y) - np.ceil(len(y) * tested)))
            if _has_classes(name, y) == classes and rows >= least:
                order = np.random.default_rng(seed).permutation(len(y))
                train, test = order[:rows], order[rows : rows + 10_000]
                y = y if classes or raw else (y - y[train].mean()) / y[train].std()
                yield name, Split(X[train], y[train], X[test], y[test])


def friedman(rows):
    """Friedman's first problem, with its ten features and its target standardised."""
    X, y = datasets.make_friedman1(rows, noise=1.0, random_state=rows)
    return scale(X), scale(y)


def _has_classes(name, y):
    # Wine quality and the age of abalone are whole numbers too, but they are ordered.
    is_ordered = name.startswith(("wine", "abalone", "pol"))
    return bool(not is_ordered and len(np.unique(y)) <= MOST_CLASSES)


def _read(folder):
    sets = {}
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as file:
            suffixes = ["", "_test"] if "X_test" in file else [""]
            X, y = (np.concatenate([file[key + suffix] for suffix in suffixes]) for key in "Xy")
        sets[path.stem] = X.astype(float), y
    return sets


def _built_in():
    return {
        "friedman1": datasets.make_friedman1(10_000, noise=1.0, random_state=0),
        "friedman3": datasets.make_friedman3(10_000, noise=0.1, random_state=0),
        "digits": datasets.load_digits(return_X_y=True),
        "hastie": datasets.make_hastie_10_2(10_000, random_state=0),
        "clusters": datasets.make_classification(
            10_000, n_informative=10, n_classes=5, random_state=0
        ),
    }
