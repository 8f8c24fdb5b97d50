"""Pictures of kernels, fits and searches.

Each function draws on `ax`, or on a new figure, and returns the axes. Core objects and estimators
work alike, in a pipeline or a search too.
"""

from jaxkern.plot.fits import decision_boundary, regression
from jaxkern.plot.kernels import gram, kernel_profile, spectrum
from jaxkern.plot.searches import cv_surface, history, relevance, validation_curve
from jaxkern.plot.style import COLOURS

__all__ = [
    "COLOURS",
    "cv_surface",
    "decision_boundary",
    "gram",
    "history",
    "kernel_profile",
    "regression",
    "relevance",
    "spectrum",
    "validation_curve",
]
