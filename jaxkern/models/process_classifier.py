"""Gaussian process classification."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from scipy.special import entr, logit

from jaxkern.boundary import precise_method
from jaxkern.inputs import as_rows, as_targets, as_weights, column_names, in_one_dtype, pad_rows
from jaxkern.kernels import Kernel
from jaxkern.kernels.base import require_kernel, scalar, typical_value
from jaxkern.kernels.white import added_variance, has_noise, white_noise
from jaxkern.linalg.evidence import evidence, linearised_evidence
from jaxkern.linalg.laplace import Hessian, Logistic, Mode, find_mode
from jaxkern.linalg.products import gram_diagonal, kernel_product
from jaxkern.linalg.programs import Names, Slopes, added, low_rank_pullback, pullback, row_pullback
from jaxkern.linalg.regularised import System
from jaxkern.models.held_out import Dataset, Linearised, in_kernel, of_kernel
from jaxkern.models.interface import Model, Task
from jaxkern.models.labels import are_labels, count_classes, labels_like, require_two_classes, signs
from jaxkern.models.latent_posterior import LatentPosterior
from jaxkern.models.losses import Loss, RowLoss, logistic_loss
from jaxkern.params import Range, cast, check_values, positive, real, require_positive
from jaxkern.runtime.backend import is_on_host, working_size, xp
from jaxkern.runtime.loops import stacked
from jaxkern.runtime.precision import Array, Numbers, is_traced, is_tracing, on_host
from jaxkern.solvers import ExactSolver, solver_for
from jaxkern.solvers.base import require_matrices
from jaxkern.status import ConvergenceWarning, Info, SolveError, unless_failed


class GaussianProcessClassifier(Model):
    """``P(y = 1) = σ(f(x))``, with ``E f = mean`` and ``cov f = amplitude kernel``.

    Laplace's approximation puts a Gaussian around the posterior's mode, which is kernel logistic
    regression. Of more than two classes, each has its own f against the rest, and all share the
    kernel and the amplitude. `tune` maximises the marginal likelihood by default. The held-out
    losses refit each fold, and score the logistic loss of its mode.

    Args:
        kernel: A positive semi-definite kernel.
        amplitude: The variance that multiplies the kernel.
        mean: The prior log odds: one constant, or with more than two classes one for each.
        solver: `Cholesky()` or `CG()`. None chooses the first if it fits in memory. The marginal
            likelihood is always dense.
        n_classes: Needed only where the labels are traced.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> y = X[:, 0] * X[:, 1] > 0
        >>> fitted = jk.tune(jk.GaussianProcessClassifier(jk.RBF()), X, y).fitted
        >>> fitted.predict_proba([[1, 1], [1, -1]]).argmax(1).tolist()
        [1, 0]
    """

    kernel: Kernel
    amplitude: Numbers = positive(default=1.0)
    mean: Numbers = real(default=0.0)
    solver: ExactSolver | None = None
    n_classes: int | None = eqx.field(default=None, static=True, kw_only=True)

    task: ClassVar[Task] = Task.CLASSIFICATION
    has_likelihood: ClassVar[bool] = True
    search_rows: ClassVar[float] = 10_000

    def __check_init__(self) -> None:
        require_kernel(self.kernel)
        require_positive("amplitude", self.amplitude)
        if not isinstance(self.solver, ExactSolver | None):
            raise TypeError(f"solver must be None, Cholesky() or CG(), not {self.solver!r}.")

    @precise_method
    def fit(self, X: Numbers, y: Numbers, sample_weight: Numbers = None) -> LatentPosterior:
        """Fit labels 0 to k - 1, or ±1. A failure raises `SolveError`, or gives NaN if traced.

        Args:
            sample_weight: How many times each row counts in the likelihood.
        """
        check_values(self)
        names, [X] = column_names(X), in_one_dtype(as_rows(X))
        y = self.targets(as_targets(y, len(X)))
        weight, classes = as_weights(sample_weight, len(X), X.dtype), self.layout(y)
        if not is_traced((y, weight)):
            require_two_classes(y, weight)
        solver, size = solver_for(self.solver, X), working_size(len(X))
        padded = pad_rows(X, size), pad_rows(y, size), pad_rows(weight, size, 0)
        terms, row_noise = on_host(solver.run(_condition, self, solver, *padded, classes))
        coef, intercept, info, magnified = terms
        if not is_tracing():
            self._report(info, X)
        if classes == 2:
            coef, intercept = coef[:, 0], intercept[0]
        return LatentPosterior(
            self.kernel,
            X.copy(),
            coef[: len(X)],
            intercept,
            info,
            magnified,
            amplitude=self.amplitude,
            row_noise=row_noise[: len(X)],
            labels=labels_like(y, classes),
            solver=solver,
            feature_names=names,
        )

    @property
    def family(self) -> Hashable:
        """Its losses, unlike other classifiers', depend on the scale of the decision values."""
        return GaussianProcessClassifier

    def layout(self, y: Numbers, trains: Any = (slice(None),)) -> int:
        """The number of classes."""
        if not is_traced(y):
            return count_classes(np.asarray(self.targets(y)), self.n_classes)
        if self.n_classes is None:
            raise ValueError(
                "Traced labels cannot be counted: pass GaussianProcessClassifier(n_classes=)."
            )
        return self.n_classes

    def targets(self, y: Numbers) -> Numbers:
        if y.size != len(y):
            raise ValueError(f"y must be a vector of labels, not shape {y.shape}.")
        return y.reshape(-1)

    def default_loss(self, layout: int) -> Loss:
        return RowLoss(logistic_loss)

    def ranges(self, X: np.ndarray, y: Numbers, weight: float, *, ard: bool) -> dict[str, Range]:
        unit = 1 / typical_value(self.kernel, X)
        is_member = signs(y.reshape(-1), self.layout(y)) > 0
        log_odds = logit((is_member.sum(1) + 1) / (len(y) + 2)).squeeze()
        return super().ranges(X, y, weight, ard=ard) | {
            "amplitude": Range(10 * unit, 1e-4 * unit, 1e5 * unit),
            "mean": Range(log_odds, log_odds - 100, log_odds + 100),
        }

    @staticmethod
    def constant_loss(data: Dataset) -> float:
        shares = np.average(signs(data.y, data.layout) > 0, axis=1, weights=data.weight)
        return float(data.weight.sum() * (entr(shares) + entr(1 - shares)).sum())

    @staticmethod
    def residuals(coef: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Randomised quantile residuals. Plain ones share their sign wherever the model is sure."""
        doubt = abs(coef) / weight[:, None]
        quantile = doubt + (1 - doubt) * np.random.default_rng(0).uniform(size=coef.shape)
        return np.asarray(np.sign(coef) * (quantile - 0.5))

    def marginal_loss(self, data: Dataset, cautious: bool) -> Array:
        _require_memory(data.X)
        (X, y, weight), solver = data.on_device(), solver_for(self.solver, data.X)
        problem = self._problem(X, y, weight, data.layout)

        def of_class(own: tuple[Array, Array]) -> Array:
            binary = _binary(problem, own)
            return evidence(binary, find_mode(solver, binary))

        return stacked(of_class, (problem.mean, problem.sign)).sum()

    def warm_marginal_loss(self, data: Dataset, cautious: bool, starts: Any) -> Linearised | None:
        if not (is_on_host() and self.is_standard):
            return None
        _require_memory(data.X)
        model, (X, y, weight) = cast(self, data.X.dtype), data.unpadded()
        solved = model._solved((X, y, weight), data.layout, starts, sketch=cautious)
        values, pulls = zip(
            *(linearised_evidence(*pair, keeps_factor=len(solved) == 1) for pair in solved),
            strict=True,
        )

        def pull_loss(cotangent: Numbers, names: Names) -> Slopes:
            matrix, of_amplitude, of_mean = pulls[0]()
            of_means = [of_mean]
            for found in (pull() for pull in pulls[1:]):
                matrix += found.matrix
                of_amplitude += found.amplitude
                of_means.append(found.mean)
            slopes = added(
                of_kernel(pullback(model.kernel, in_kernel(names), X, matrix)),
                model._own_slopes(X, matrix.diagonal(), of_amplitude, np.array(of_means), names),
            )
            return {name: cotangent * slope for name, slope in slopes.items()}

        return Linearised(sum(values), pull_loss, _columns(solved), is_bulky=True)

    def held_out(self, data: Dataset) -> Array:
        """A fold's labels are traced, so its fit must be told how many classes there are."""
        return Model.held_out(dataclasses.replace(self, n_classes=data.layout), data)

    def linearised_held_out(self, data: Dataset, starts: Any) -> Linearised | None:
        if not (is_on_host() and self.is_standard):
            return None
        assert data.folds is not None
        model, splits = cast(self, data.X.dtype), data.folds.splits()
        shape = (*data.folds.test.shape, len(signs(data.y[:1], data.layout)))
        decisions, ends = np.zeros(shape, data.X.dtype), []
        for at, (train, test) in enumerate(splits):
            rows = data.X[train], data.y[train], data.weight[train]
            solved = model._solved(rows, data.layout, starts and starts[at], data.sketch)
            ends.append(_columns(solved))
            values = kernel_product(model.kernel, data.X[test], rows[0], model.amplitude * ends[at])
            is_finished = all(mode.info.ok for _, mode in solved)
            decisions[at, : len(test)] = values + model.mean if is_finished else np.nan

        def pull(cotangent: np.ndarray, names: Names) -> Slopes:
            folds = zip(splits, ends, cotangent.reshape(shape), strict=False)
            return added(*(model._fold_slopes(data, *fold, names) for fold in folds))

        return Linearised(decisions[..., 0] if data.layout == 2 else decisions, pull, ends)

    def _problem(self, X: Array, y: Array, weight: Array, classes: int) -> Logistic:
        """With a mean and a row of signs for each latent function."""
        sign = signs(y, classes).astype(X.dtype)
        if self.mean.size not in (1, len(sign)):
            raise ValueError(f"mean has {self.mean.size} values, but y has {classes} classes.")
        noise = xp.broadcast_to(white_noise(self.kernel, X), weight.shape)
        prior = System(self.kernel, X, noise, gram_diagonal(self.kernel, X)).kept_in_memory()
        amplitude = scalar("amplitude", self.amplitude)
        weight = unless_failed(weight, (weight >= 0) & (amplitude > 0) & are_labels(y, classes))
        mean = xp.broadcast_to(self.mean.reshape(-1), len(sign))
        return Logistic(prior, amplitude, mean, sign, weight)

    def _binaries(self, X: Array, y: Array, weight: Array, classes: int) -> list[Logistic]:
        problem = self._problem(X, y, weight, classes)
        return [_binary(problem, own) for own in zip(problem.mean, problem.sign, strict=True)]

    def _solved(
        self, rows: tuple[Array, Array, Array], classes: int, starts: Any, sketch: bool
    ) -> list[tuple[Logistic, Mode]]:
        """On the host, each latent function's problem and mode."""
        solver = solver_for(self.solver, rows[0])
        return [
            (binary, find_mode(solver, binary, None if starts is None else starts[:, at], sketch))
            for at, binary in enumerate(self._binaries(*rows, classes))
        ]

    def _fold_slopes(
        self, data: Dataset, split: tuple[Array, Array], a: Array, G: Array, names: Names
    ) -> Slopes:
        """From the cotangent G of a fold's decisions. Its mode moves by ``-R (dK a + dmean)``."""
        (train, test), solver = split, solver_for(self.solver, data.X[split[0]])
        X, Z, G = data.X[train], data.X[test], G[: len(test)]
        binaries = self._binaries(X, data.y[train], data.weight[train], data.layout)
        of_a = kernel_product(self.kernel, X, Z, self.amplitude * G)
        V, of_amplitude = np.empty_like(a), (of_a * a).sum()
        for at, binary in enumerate(binaries):
            centred = binary.times(a[:, at])
            hessian = Hessian.at(solver, binary, binary.mean + centred)
            V[:, at] = -hessian.solve(solver, binary, of_a[:, at])
            of_amplitude += (V[:, at] * centred).sum()
        left, right = np.vstack([V, G]), self.amplitude * a
        found = low_rank_pullback(self.kernel, in_kernel(names), np.vstack([X, Z]), X, left, right)
        own = (V * right).sum(1), of_amplitude / self.amplitude, left.sum(0)
        return added(of_kernel(found), self._own_slopes(X, *own, names))

    def _own_slopes(
        self, X: Array, of_diagonal: Array, of_amplitude: Array, of_means: Array, names: Names
    ) -> Slopes:
        """Those that do not come through the kernel's values between rows."""
        of_mean = of_means.sum() if self.mean.size == 1 else of_means
        slopes = {"amplitude": of_amplitude, "mean": of_mean}
        if not has_noise(self.kernel):
            return slopes
        found = row_pullback(added_variance, self.kernel, in_kernel(names), X, of_diagonal.copy())
        return slopes | of_kernel(found)

    def _report(self, info: Info, X: np.ndarray) -> None:
        if not info.is_usable:
            self.kernel.diag(X)  # Raises on overflow.
            raise SolveError(
                f"The posterior has no mode that {X.dtype} can find: on this data the "
                f"{type(self.kernel).__name__} kernel has negative eigenvalues, or is too large. "
                "Use a PSD kernel, scale X, or lower the amplitude or the weights."
            )
        if not info.ok:
            warnings.warn(
                f"Newton's method still moved by {info.residual:.2g} after {info.steps} steps. "
                "Scale X, or lower the amplitude or the weights.",
                ConvergenceWarning,
                stacklevel=5,
            )


def _binary(problem: Logistic, own: tuple[Array, Array]) -> Logistic:
    return problem._replace(mean=own[0], sign=own[1])


def _columns(solved: list[tuple[Logistic, Mode]]) -> np.ndarray:
    return np.column_stack([mode.a for _, mode in solved])


def _require_memory(X: Numbers) -> None:
    require_matrices(3, X, "Use fewer rows, or folds with solver=CG().")


def _condition(
    model: GaussianProcessClassifier,
    solver: ExactSolver,
    X: Array,
    y: Array,
    weight: Array,
    classes: int,
) -> tuple[tuple[Array, Array, Info, Array], Array]:
    """The terms of the latent means, and each row's noise, with a column for each function."""
    problem = cast(model, X.dtype)._problem(X, y, weight, classes)

    def of_class(own: tuple[Array, Array]) -> tuple[Mode, Array]:
        binary = _binary(problem, own)
        mode = find_mode(solver, binary)
        return mode, binary.system(mode.f).noise

    modes, noise = stacked(of_class, (problem.mean, problem.sign))
    info = jax.tree.map(lambda part: part.max(), modes.info)
    coef = problem.amplitude * modes.a.T
    return (coef, problem.mean.copy(), info, modes.cancellation.max()), noise.T
