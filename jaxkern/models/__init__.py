"""Models, and the kernel expansion that they fit."""

from jaxkern.models.expansion import Expansion
from jaxkern.models.ridge import Cholesky, Ridge

__all__ = ["Cholesky", "Expansion", "Ridge"]
