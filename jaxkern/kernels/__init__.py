"""Kernels, one family a file."""

from jaxkern.kernels.base import Constant, Kernel, Product, Sum
from jaxkern.kernels.dot_product import Linear, Polynomial, Sigmoid
from jaxkern.kernels.precomputed import Precomputed
from jaxkern.kernels.stationary import RBF, Matern

__all__ = [
    "RBF",
    "Constant",
    "Kernel",
    "Linear",
    "Matern",
    "Polynomial",
    "Precomputed",
    "Product",
    "Sigmoid",
    "Sum",
]
