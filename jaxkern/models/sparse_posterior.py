"""A sparse Gaussian process that is conditioned on data."""

from jaxkern.models.posterior import Posterior


class SparsePosterior(Posterior):
    """A fitted `GaussianProcess` with `solver=Nystrom(m)`."""
