"""Kernels, one family a file."""

from jaxkern.kernels.base import Constant, Kernel, Power, Product, Sum
from jaxkern.kernels.dot_product import Linear, Polynomial, Sigmoid, Tanimoto
from jaxkern.kernels.featurewise import AdditiveChi2, Chi2, Laplacian
from jaxkern.kernels.mapped import Columns, Cosine, Periodic, Warped
from jaxkern.kernels.precomputed import Precomputed
from jaxkern.kernels.psd import check_psd
from jaxkern.kernels.spectral import random_features
from jaxkern.kernels.stationary import RBF, Matern, RationalQuadratic

__all__ = [
    "RBF",
    "AdditiveChi2",
    "Chi2",
    "Columns",
    "Constant",
    "Cosine",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Periodic",
    "Polynomial",
    "Power",
    "Precomputed",
    "Product",
    "RationalQuadratic",
    "Sigmoid",
    "Sum",
    "Tanimoto",
    "Warped",
    "check_psd",
    "random_features",
]
