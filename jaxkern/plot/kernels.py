"""What a kernel looks like, along a line and on a data set."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm

from jaxkern.kernels import Kernel, check_psd
from jaxkern.plot.style import BLUE, GREY, RED, axes, colour
from jaxkern.plot.subjects import kernel_of, transformed
from jaxkern.runtime.precision import Numbers


def kernel_profile(
    kernels: Any,
    anchor: Numbers = 0.0,
    span: tuple[float, float] = (-3, 3),
    *,
    feature: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """``k(x, anchor)`` as one feature of x runs over `span`.

    Args:
        kernels: One, a list, or a dictionary whose keys are their labels.
        anchor: A number or a row.
    """
    anchor, line = np.atleast_2d(anchor).astype(float), np.linspace(*span, 401)
    X = np.repeat(anchor, len(line), axis=0)
    X[:, feature] = line
    if not isinstance(kernels, Mapping):
        found = [
            kernel_of(one, X)
            for one in (kernels if isinstance(kernels, list | tuple) else [kernels])
        ]
        kernels = {repr(kernel): kernel for kernel in found}
    ax, dashes = axes(ax, "x", "k(x, anchor)"), itertools.cycle(["-", "--", "-.", ":"])
    for number, (label, kernel) in enumerate(kernels.items()):
        values = kernel_of(kernel, X)(X, anchor)[:, 0]
        ax.plot(line, values, next(dashes), color=colour(number), label=label)
    ax.axvline(anchor[0, feature], color=GREY, linewidth=0.6)
    ax.legend(fontsize="small")
    return ax


def gram(kernel: Any, X: Numbers, y: Numbers = None, *, ax: Axes | None = None) -> Axes:
    """The Gram matrix. With labels y its rows are sorted by class, so that classes are blocks."""
    X = transformed(kernel, X)
    if y is not None and len(y) != len(X):
        raise ValueError(f"y has {len(y)} rows, but X has {len(X)}.")
    order = slice(None) if y is None else np.argsort(np.ravel(y), stable=True)
    K, label = np.asarray(kernel_of(kernel, X)(X[order])), "row" if y is None else "class"
    ax = axes(ax, label, label)
    shades: dict[str, Any] = (
        {"cmap": "RdBu_r", "norm": CenteredNorm()} if K.min() < 0 else {"cmap": "cividis"}
    )
    ax.figure.colorbar(ax.imshow(K, **shades), ax=ax, label="k(x, z)", shrink=0.85)
    if y is not None:
        classes, counts = np.unique(y, return_counts=True)
        ends, names = counts.cumsum() - 0.5, [str(name) for name in classes]
        ax.set_xticks(ends - counts / 2, names)
        ax.set_yticks(ends - counts / 2, names)
        for end in ends[:-1]:
            ax.axhline(end, color="white", linewidth=0.8)
            ax.axvline(end, color="white", linewidth=0.8)
    return ax


def spectrum(kernel: Any, X: Numbers, *, ax: Axes | None = None) -> Axes:
    """The Gram matrix's eigenvalues, largest first, with `check_psd`'s verdict as the title."""
    X = transformed(kernel, X)
    is_function = callable(kernel) and not isinstance(kernel, Kernel)
    found = check_psd(kernel if is_function else kernel_of(kernel, X), X)
    values, ax = found.eigenvalues[::-1], axes(ax, "rank", "eigenvalue")
    ranks, is_negative = np.arange(1, len(values) + 1), values < -found.tolerance
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.plot(ranks[~is_negative], values[~is_negative], "o", color=BLUE, markersize=3)
    ax.plot(ranks[is_negative], values[is_negative], "v", color=RED, markersize=4)
    # Linear near zero and logarithmic beyond, so that both signs and every size show.
    linear = 10 ** (np.floor(np.log10(np.abs(values).max() or 1)) - 2)
    ax.set_yscale("symlog", linthresh=linear)
    ax.autoscale()
    flaw = f"eigenvalue {found.min_eigenvalue:.3g}" if found.is_symmetric else "not symmetric"
    ax.set_title("PSD" if found.is_psd else f"not PSD: {flaw}")
    return ax
