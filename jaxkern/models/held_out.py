"""Data with the rows that each fold holds out, as a model gets it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np

from jaxkern.inputs import pad_rows
from jaxkern.linalg.programs import Names, Slopes
from jaxkern.runtime.hardware import round_up, size_class
from jaxkern.runtime.precision import Numbers, is_traced, namespace

Splits: TypeAlias = list[tuple[Numbers, Numbers]]

PADDING = 2**30
"""The index that fills a fold up to the common size."""


class Folds(eqx.Module):
    """Splits as two matrices of row numbers, one fold a row.

    Attributes:
        complementary: Whether each fold trains on exactly the rows that it does not test.
    """

    train: Numbers
    test: Numbers
    complementary: bool = eqx.field(static=True)

    @classmethod
    def of(cls, splits: Splits, rows: int) -> "Folds":
        trains, tests = zip(*splits, strict=True)
        xp, most_tested = namespace(splits), max(map(len, tests))

        def stack(parts: tuple[Numbers, ...], size: int) -> Numbers:
            return xp.stack([pad_rows(part.astype(np.int32), size, PADDING) for part in parts])

        complementary = not is_traced(splits) and all(
            (np.bincount(np.concatenate(split), minlength=rows) == 1).all() for split in splits
        )
        return cls(
            stack(trains, size_class(max(map(len, trains)))),
            stack(tests, size_class(most_tested) if most_tested > 32 else round_up(most_tested, 2)),
            complementary,
        )

    def thinned(self, kept: np.ndarray, tested: float) -> "Folds":
        """In the same shapes, training on the rows in `kept`, with just enough folds to test."""
        train = np.sort(
            np.where(np.append(kept, False).take(self.train, mode="clip"), self.train, PADDING)
        )
        counts = (self.test != PADDING).sum(1) * (train[:, 0] != PADDING)
        is_used = ((counts > 0) & (counts.cumsum() - counts < tested))[:, None]
        first = np.argsort(~is_used[:, 0], stable=True)
        train, test = (np.where(is_used, part, PADDING)[first] for part in (train, self.test))
        return Folds(train, test, False)

    def splits(self) -> Splits:
        """The concrete (train, test) rows without their padding, less the folds that are empty."""
        parts = zip(self.train, self.test, strict=True)
        return [(a[a != PADDING], b[b != PADDING]) for a, b in parts if a[0] != PADDING]


class Dataset(eqx.Module):
    """Checked rows, padded with weight zero to a size class so that they share compiled code.

    Attributes:
        rows: How many are real.
        folds: None for leave-one-out, or where nothing is held out.
        layout: What `Model.layout` made of the labels.
        sketch: Whether results may be estimates that are good enough to steer a search.
    """

    X: Numbers
    y: Numbers
    weight: Numbers
    rows: Numbers
    folds: Folds | None = None
    layout: Any = eqx.field(default=None, static=True)
    sketch: bool = eqx.field(default=False, static=True)

    @classmethod
    def of(cls, X: Numbers, y: Numbers, weight: Numbers, **options: Any) -> "Dataset":
        size = size_class(len(X))
        padded = pad_rows(X, size), pad_rows(y, size), pad_rows(weight, size, 0)
        return cls(*padded, np.int32(len(X)), **options)

    def on_device(self) -> tuple[jax.Array, ...]:
        """X, y and the weights, ready for traced indices."""
        return tuple(map(jax.numpy.asarray, (self.X, self.y, self.weight)))

    def unpadded(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.X[: self.rows], self.y[: self.rows], self.weight[: self.rows]


class Linearised(NamedTuple):
    """A concrete result, with the transpose of its derivative in the hyperparameters.

    Attributes:
        pull: From the result's cotangent to the slopes, of at least the hyperparameters named.
            It may be called only once.
        starts: The solutions of its solves, from which an iterative model starts the next ones.
        is_bulky: Whether `pull` holds a matrix, so that only the latest should be kept.
    """

    value: Numbers
    pull: Callable[[Numbers, Names], Slopes]
    starts: Any = None
    is_bulky: bool = False


def in_kernel(names: Names) -> Names:
    """Those of a model's names that belong to its kernel, as the kernel knows them."""
    return tuple(name.removeprefix("kernel__") for name in names if name.startswith("kernel__"))


def of_kernel(slopes: Slopes) -> Slopes:
    """A kernel's slopes, under their names in the model."""
    return {f"kernel__{name}": slope for name, slope in slopes.items()}
