"""What the support vector machines share: fitting their duals, directly or under a trace."""

import abc
import operator
import warnings
from collections.abc import Hashable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxkern.inputs import pad_rows, real_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.base import require_kernel
from jaxkern.kernels.programs import is_slow
from jaxkern.linalg.products import Subset, precomputed
from jaxkern.linalg.programs import Names, Slopes, added
from jaxkern.models.held_out import Dataset, Linearised, in_kernel, of_kernel
from jaxkern.models.interface import Model, Task
from jaxkern.models.svm.fits import SVMFit
from jaxkern.params import cast, check_values, winsorised
from jaxkern.qp.batch import (
    Settings,
    Solution,
    solve_on_host,
    solve_traced,
    with_derivatives,
)
from jaxkern.qp.problem import Dual
from jaxkern.qp.pullback import DualSlopes, SolvedDuals
from jaxkern.qp.solver import WIDEST
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.hardware import dual_blocks, size_class
from jaxkern.runtime.lean import scatter_add
from jaxkern.runtime.precision import Numbers, is_traced, is_tracing, namespace, on_host
from jaxkern.runtime.threads import map_threads
from jaxkern.status import (
    ConvergenceWarning,
    Info,
    KernelOverflowError,
    Status,
    is_accurate,
    unless_failed,
)


class SupportVectorMachine(Model):
    """A model that is the solution of one or more duals.

    Args:
        tol: Stop when no pair of variables violates the optimality conditions by more.
        max_steps: The most steps for one dual. The default is far more than scaled data needs.
        cache_size: Megabytes in which the kernel matrix of wide data may be stored.
    """

    kernel: Kernel
    tol: float = eqx.field(default=1e-3, static=True, kw_only=True, converter=float)
    max_steps: int | None = eqx.field(default=None, static=True, kw_only=True)
    cache_size: float = eqx.field(default=200, static=True, kw_only=True, converter=float)

    search_rows: ClassVar[float] = 20_000
    has_kinks: ClassVar[bool] = True
    _has_many_free: ClassVar[bool] = False

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        if not 0 < self.tol < np.inf:
            raise ValueError(f"tol must be positive, not {self.tol}.")
        if self.max_steps is not None and not self.max_steps >= 0:
            raise ValueError(f"max_steps must be None, or 0 or more, not {self.max_steps}.")
        if not self.cache_size >= 0:
            raise ValueError(f"cache_size must not be negative, but is {self.cache_size}.")

    @property
    def skips_padding(self) -> bool:  # type: ignore[override]
        return self.is_standard

    @property
    def family(self) -> Hashable:
        return type(self)

    def targets(self, y: Numbers) -> Numbers:
        return y.reshape(len(y)) if y[0].size == 1 else y

    def dual_shape(self, rows: int, layout: Any) -> tuple[int, int]:
        """How many duals there are, and how many variables each has."""
        return 1, dual_blocks(rows).rows

    @abc.abstractmethod
    def _duals(self, y: Numbers, weight: Numbers, used: Numbers, layout: Any) -> Dual:
        """The stack of duals on the rows in the mask `used`."""

    @abc.abstractmethod
    def _box(self) -> Numbers:
        """The factor between a row's weight and its bound."""

    @abc.abstractmethod
    def _own_slopes(self, duals: Dual, found: DualSlopes) -> Slopes:
        """The chain rule through `_duals`."""

    @abc.abstractmethod
    def _fitted(self, y: Numbers, support: Numbers, layout: Any, *fields: Any) -> SVMFit:
        """The fit, from the fields of an `SVMFit`."""

    def _fit(
        self, X: Numbers, y: Numbers, weight: Numbers, previous: SVMFit | None, show: bool | None
    ) -> Any:
        check_values(self)
        if is_tracing():
            return _fit_traced(self, X, y, weight, self.layout(y), previous)
        fitted = self.solve(X, y, weight, previous, show)
        if not fitted.info.ok:
            warnings.warn(unfinished(fitted.info, self.tol), ConvergenceWarning, stacklevel=4)
        return fitted

    def solve(
        self, X: Numbers, y: Numbers, weight: Numbers, previous: SVMFit | None, show: bool | None
    ) -> Any:
        """The fit to checked NumPy arrays, with x64 on. The caller reports an unfinished one."""
        layout, (model, previous) = self.layout(y), on_host((self, previous))
        duals = model._warmed(model._duals(y, weight, weight > 0, layout), previous, len(X))
        source = _source(model, model.kernel, X, y, _entries(duals))
        solution = solve_on_host(*source, duals, self._settings(X, duals), show)
        if (solution.info.status == Status.OVERFLOW).any():
            raise KernelOverflowError.of(self.kernel, X.dtype)
        return on_host(model._expansion(X, y, duals, solution, layout))

    def held_out(self, data: Dataset) -> Array:
        if not self.is_standard:
            return super().held_out(data)
        (X, y, weight), folds, layout = data.on_device(), data.folds, data.layout
        assert folds is not None
        count, size = self.dual_shape(folds.train.shape[1], layout)
        kernel, rows = _source(self, self.kernel, X, y, len(folds.train) * count * size**2)

        def decide(split: tuple[Array, Array]) -> Array:
            (train, used), (test, _) = (real_rows(part, len(X)) for part in split)
            duals = self._duals(y[train], weight[train], used, layout)
            found = solve_traced(kernel, jnp.asarray(rows)[train], duals, self._settings(X, duals))
            found = with_derivatives(self.kernel, X[train], duals, found)
            fitted = self._expansion(X[train], y[train], duals, found, layout)
            return unless_failed(fitted.evaluate(X[test]), self._is_finished(fitted.info))

        return lax.map(decide, (folds.train, folds.test))

    def linearised_held_out(self, data: Dataset, starts: Any) -> Linearised | None:
        """The host solves the folds: from warm starts, on every core, and open to Ctrl-C."""
        if not self.is_standard:
            return None
        assert data.folds is not None
        model, X, splits = on_host(self), data.X, data.folds.splits()
        trains = data.folds.train[: len(splits)]
        stacks, solutions = model._solve_folds(data, trains, starts)
        folds = [
            SolvedDuals(model.kernel, X, duals, found, real_rows(train, len(X))[0], test)
            for duals, found, train, (_, test) in zip(
                stacks, solutions, trains, splits, strict=True
            )
        ]
        count = len(stacks[0].rows)
        decisions = np.zeros((*data.folds.test.shape, count), X.dtype)
        for at, values in enumerate(map_threads(SolvedDuals.decision, folds)):
            is_sound = model._is_finished(solutions[at].info).all()
            is_sound &= is_accurate(solutions[at].cancellation.max(), X.dtype)
            decisions[at, : len(values)] = values if is_sound else np.nan

        def pull(cotangent: np.ndarray, names: Names) -> Slopes:
            def of_fold(at: int) -> Slopes:
                fold, G = folds[at], cotangent.reshape(decisions.shape)[at]
                found = fold.pull(G[: len(fold.test)], in_kernel(names))
                return of_kernel(found.kernel) | model._own_slopes(fold.duals, found)

            return added(*map_threads(of_fold, range(len(folds))))

        starts = [np.nan_to_num(found.a / model._box()) for found in solutions]
        return Linearised(decisions[..., 0] if count == 1 else decisions, pull, starts)

    def _solve_folds(
        self, data: Dataset, trains: np.ndarray, starts: Any
    ) -> tuple[list[Dual], list[Solution]]:
        """Each fold's duals and their solutions.

        Args:
            starts: None, or each fold's variables over the box, for a similar model.
        """
        X, y, weight, layout = data.X, data.y, data.weight, data.layout
        folds, stacks = [real_rows(train, len(X)) for train in trains], []
        for number, (train, used) in enumerate(folds):
            duals = self._duals(y[train], weight[train], used, layout)
            if starts is not None:
                duals = duals.started_near((starts[number] * self._box()).astype(X.dtype))
            stacks.append(duals)
        settings, entries = self._settings(X, stacks[0]), [_entries(duals) for duals in stacks]
        if data.sketch and self.task is Task.REGRESSION:  # A search is the same in any units of y.
            unit = np.clip(np.std(winsorised(y[: data.rows])), 1, WIDEST)
            settings = settings._replace(tol=self.tol * unit)
        kernel, rows = _source(self, self.kernel, X, y, sum(entries))
        if _is_worth_storing(self, kernel, rows[: trains.shape[1]], entries[0]):
            # The folds' matrices fit in the cache one at a time, but not together.
            solutions = [
                solve_on_host(*_source(self, kernel, X[train], y[train], size), duals, settings)
                for (train, _), duals, size in zip(folds, stacks, entries, strict=True)
            ]
        else:
            numbered = (d._replace(rows=t[d.rows]) for (t, _), d in zip(folds, stacks, strict=True))
            joined = Dual(*map(np.concatenate, zip(*numbered, strict=True)))
            found = solve_on_host(kernel, rows, joined, settings)
            parts = np.split(np.arange(len(joined.rows)), len(folds))
            solutions = [jax.tree.map(operator.itemgetter(part), found) for part in parts]
        return stacks, solutions

    def _is_finished(self, info: Info) -> Numbers:
        """A loss has no `info` in which to admit an unfinished solve that was not asked for."""
        worst = Status.OK if self.max_steps is None else Status.STEP_LIMIT
        return info.status <= worst.value

    def _bounds(self, weight: Numbers) -> Numbers:
        """Rounded alike on the host and in a trace, which must agree on who is at a bound."""
        return self._box().astype(weight.dtype) * weight

    def _settings(self, X: Numbers, duals: Dual) -> Settings:
        large = self._has_many_free or X.shape[1] >= 50
        return Settings(self.tol, self.max_steps, large, len(duals.rows))

    def _warmed(self, duals: Dual, previous: SVMFit | None, rows: int) -> Dual:
        """The duals, started from an earlier fit's variables, scaled to the new box."""
        if previous is None:
            return duals
        xp, count = namespace(duals, previous), len(duals.rows)
        if int(np.prod(previous.coef.shape[1:])) != count:
            raise ValueError("warm_start is a fit with another number of classes.")
        coef = previous.coef.reshape(len(previous.coef), count) / previous.C * self._box()
        slots = xp.minimum(previous.support, rows)
        by_row = scatter_add((rows + 1, count), slots, xp.nan_to_num(coef))
        guess = by_row[duals.rows, xp.arange(count)[:, None]]
        return duals.started_near(guess.astype(duals.start.dtype))

    def _expansion(self, X: Numbers, y: Numbers, duals: Dual, found: Solution, layout: Any) -> Any:
        xp, count = namespace(X, duals, found), len(duals.rows)
        info = Info(found.info.status.max(), found.info.steps.sum(), found.info.gap.max())
        is_support = scatter_add((len(X),), duals.rows, found.is_support.astype(np.int32)) > 0
        support: Numbers
        size: Numbers
        if xp is np:
            support, size = np.flatnonzero(is_support), is_support.sum()
        else:
            support, size = Subset.where(is_support)
        # Other rows add their zeros to a neighbour's slot. One exists even with no support vectors.
        slots = xp.maximum(is_support.cumsum() - 1, 0)[duals.rows], xp.arange(count)[:, None]
        coef = scatter_add((max(len(support), 1), count), slots, found.a)[: len(support)]
        centers, intercept = xp.asarray(X)[support], found.intercept
        if xp is jnp:
            coef, intercept = (unless_failed(part, info.is_usable) for part in (coef, intercept))
        magnified = found.cancellation.max()
        per_pair = coef.T, intercept, found.objective, found.info.steps
        coef, intercept, objective, steps = (part[0] if count == 1 else part for part in per_pair)
        fields = centers, coef.T, intercept, info, magnified, support, size, objective, steps
        return self._fitted(y, support, layout, self.kernel, *fields, self._box())


def unfinished(info: Info, tol: float) -> str:
    cause = "stalled" if info.status == Status.STALLED else "reached its step limit"
    return (
        f"The solver {cause} with a gap of {info.gap:.3g}, above tol={tol:g}. Try scaling X, for "
        "example with StandardScaler, or a smaller C or a larger tol."
    )


def _entries(duals: Dual) -> float:
    sizes = np.full(len(duals.rows), duals.rows.shape[1]) if is_traced(duals.size) else duals.size
    return float(np.square(sizes, dtype=float).sum())


def _is_worth_storing(
    model: SupportVectorMachine, kernel: Kernel, X: Numbers, entries: float
) -> bool:
    """Whether the matrix on X fits, and saves work for duals whose own sizes sum to `entries`."""
    fits = len(X) ** 2 * X.dtype.itemsize <= model.cache_size * 2**20
    return is_slow(kernel, X) and fits and entries >= len(X) ** 2 / 2


def _source(
    model: SupportVectorMachine, kernel: Kernel, X: Numbers, y: Numbers, entries: float
) -> tuple[Kernel, Numbers]:
    """Where the solver reads the matrix: from the kernel on X, or from a stored copy."""
    if not _is_worth_storing(model, kernel, X, entries):
        return kernel, X
    # Duals list their rows by class, so in that order lookups are nearly contiguous.
    xp, keys = namespace(X, y), y.reshape(len(X), -1)[:, 0]
    order = xp.argsort(keys * (model.task is Task.CLASSIFICATION), stable=True)
    kernel = precomputed(kernel, pad_rows(xp.asarray(X)[order], size_class(len(X))))
    return kernel, xp.argsort(order).astype(X.dtype)[:, None]


@compiled
def _fit_traced(
    model: SupportVectorMachine,
    X: Array,
    y: Array,
    weight: Array,
    layout: Any,
    previous: SVMFit | None,
) -> SVMFit:
    model = cast(model, X.dtype)
    weight = unless_failed(weight, (weight >= 0).all() & (model._box() > 0))
    duals = model._warmed(model._duals(y, weight, jnp.ones(len(X), bool), layout), previous, len(X))
    source = _source(model, model.kernel, X, y, _entries(duals))
    found = solve_traced(*source, duals, model._settings(X, duals))
    solution = with_derivatives(model.kernel, X, duals, found)
    return model._expansion(X, y, duals, solution, layout)
