"""The prior mean of a Gaussian process, as a function of one row."""

import jax
from jaxtyping import Array, Float

from jaxkern.kernels.mapped import Function
from jaxkern.kernels.programs import by_rows
from jaxkern.params import cast
from jaxkern.runtime.backend import is_on_host
from jaxkern.runtime.dispatch import compiled
from jaxkern.runtime.precision import Numbers


def row_means(function: Function, X: Numbers) -> Numbers:
    """Its values on checked rows, with one column, or one for each target."""
    return by_rows(_row_means, function, X) if is_on_host() else _row_means(function, X)  # type: ignore[arg-type]


@compiled
def _row_means(function: Function, X: Float[Array, "n d"]) -> Float[Array, "n t"]:
    return jax.vmap(cast(function, X.dtype))(X).reshape(len(X), -1).astype(X.dtype)
