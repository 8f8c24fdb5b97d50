"""Ridge regression on explicit features, which is accurate whatever the scale of each.

Their Gram matrix would add the squares of large and small features, and so round the small away.
"""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxkern.linalg.dense import matmul, orthonormaliser
from jaxkern.runtime.backend import xp
from jaxkern.runtime.precision import without_derivatives


class Primal(NamedTuple):
    """The minimum of ``Σ wᵢ (yᵢ - featuresᵢ·slopes - intercept)² + alpha ‖slopes‖²``.

    Attributes:
        coef: Of the same model as an expansion on the rows.
        leverage: How far each row's fitted value follows its own target.
    """

    slopes: Float[Array, "k t"]
    intercept: Float[Array, " t"]
    coef: Float[Array, "n t"]
    residuals: Float[Array, "n t"]
    leverage: Float[Array, " n"]

    @classmethod
    def solve(
        cls, features: Array, Y: Array, weight: Array, alpha: Array, intercept: bool
    ) -> "Primal":
        share = intercept * weight / weight.sum()
        origin, offset = matmul(share, features), matmul(share, Y)
        features, Y = features - origin[None], Y - offset[None]
        identity = xp.eye(len(origin), dtype=Y.dtype)
        design = xp.vstack([xp.sqrt(weight)[:, None] * features, xp.sqrt(alpha) * identity])

        # In this basis the normal equations are nearly the identity. Any basis gives the same
        # solution, so it needs no derivative.
        basis = orthonormaliser(without_derivatives(design))
        whitened = matmul(features, basis)
        weighted = weight[:, None] * whitened
        inverse = _inverse_near_identity(
            matmul(weighted.T, whitened) + alpha * matmul(basis.T, basis)
        )

        solution = matmul(inverse, matmul(weighted.T, Y))
        slopes = matmul(basis, solution)
        leverage = (matmul(weighted, inverse) * whitened).sum(1) + share
        residuals = Y - matmul(whitened, solution)
        # A small alpha magnifies the residuals' rounding. Remove the part that predictions see.
        coef = weight[:, None] * residuals / alpha
        excess = matmul(whitened.T, coef) - matmul(basis.T, slopes)
        coef -= matmul(weighted, matmul(inverse, excess)) + xp.outer(share, coef.sum(0))
        return cls(slopes, offset - matmul(origin, slopes), coef, residuals, leverage)


def _inverse_near_identity(matrix: Array) -> Array:
    """By Newton's iteration, which leaves the eighth power of the distance from the identity."""
    identity = xp.eye(len(matrix), dtype=matrix.dtype)
    inverse = 2 * identity - matrix
    for _ in range(2):
        inverse = matmul(inverse, 2 * identity - matmul(matrix, inverse))
    return inverse
