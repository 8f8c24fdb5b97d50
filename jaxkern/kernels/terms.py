"""Find a term in a sum of kernels, whose hyperparameters may have been tuned since."""

import functools
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.kernels.base import Kernel, Product, Sum, require_kernel
from jaxkern.runtime.precision import Numbers, is_traced, namespace


def matching_term(kernel: Kernel, term: Kernel) -> Kernel:
    """The part of the sum `kernel` that has the form of `term`. Values decide among several."""
    require_kernel(term)
    parts = list(_parts(kernel, Sum))
    alike = [part for part in parts if _has_same_form(part, term)]
    if not alike and isinstance(term, Sum):
        return matching_term(kernel, term.k1) + matching_term(kernel, term.k2)
    if len(alike) == 1 and not _is_factor(term, kernel, alike[0]):
        return alike[0]
    matches = [_is_equal(part, term) for part in alike]
    if len(alike) > 1 and is_traced(matches):
        return _selected(alike, matches, term)
    if any(matches):
        return alike[matches.index(True)]
    terms = ", ".join(repr(part) for part in parts if not isinstance(part, Sum))
    fault = "could be several terms" if len(alike) > 1 else "is not a term"
    raise ValueError(
        f"kernel={term!r} {fault} of the fit's sum, whose terms are: {terms}. "
        "Pass one of those, such as fitted.kernel.k1."
    )


def _parts(kernel: Kernel, *kinds: type[Sum] | type[Product]) -> Iterator[Kernel]:
    """The kernel, and all that these operations combine into it."""
    yield kernel
    if isinstance(kernel, kinds):
        yield from _parts(kernel.k1, *kinds)
        yield from _parts(kernel.k2, *kinds)


def _has_same_form(first: Kernel, second: Kernel) -> bool:
    return bool(jax.tree.structure(first) == jax.tree.structure(second))  # type: ignore[operator]


def _has_same_shapes(first: Kernel, second: Kernel) -> bool:
    return bool(jax.tree.map(np.shape, first) == jax.tree.map(np.shape, second))


def _is_equal(first: Kernel, second: Kernel) -> Numbers:
    """In float32, since a trace may have rounded either."""
    if not (_has_same_form(first, second) and _has_same_shapes(first, second)):
        return False
    xp = namespace(first, second)
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    equal = (xp.all(xp.asarray(a, np.float32) == xp.asarray(b, np.float32)) for a, b in pairs)
    return functools.reduce(operator.and_, equal, True)


def _is_factor(term: Kernel, kernel: Kernel, lookalike: Kernel) -> bool:
    """Whether the term was taken from inside a product, and only resembles a term of the sum."""
    if is_traced((term, kernel)) or _is_equal(lookalike, term):
        return False
    return any(_is_equal(part, term) for part in _parts(kernel, Sum, Product))


def _selected(parts: list[Kernel], matches: list[Numbers], term: Kernel) -> Kernel:
    """In a trace, the first part that matches, or NaN if none does."""
    kept = [at for at, part in enumerate(parts) if _has_same_shapes(part, term)]

    def select(*leaves: Numbers) -> Numbers:
        return jnp.select([matches[at] for at in kept], leaves, np.nan)

    return jax.tree.map(select, *(parts[at] for at in kept))  # type: ignore[no-any-return]
