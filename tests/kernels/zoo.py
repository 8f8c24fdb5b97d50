"""Every kernel, with an independent formula for five features that are not negative."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

import jaxkern as jk
from tests.oracles import rbf

GAMMAS = np.array([0.1, 0.5, 1.0, 0.3, 0.2])
NETWORK = eqx.nn.MLP(5, 2, 4, 1, jnp.tanh, key=jax.random.key(0))


class Cauchy(jk.Kernel):
    scale: float = 2
    power: int = 2

    def pair(self, x, z):
        return (1 + jnp.sum((x - z) ** 2) / self.scale) ** -self.power


def _network(X):
    (A, a), (B, b) = (
        (np.float64(layer.weight), np.float64(layer.bias)) for layer in NETWORK.layers
    )
    return np.tanh(X @ A.T + a) @ B.T + b


def _periodic(X, Z):
    return np.exp(-2 * (np.sin(np.pi * (X[:, None] - Z) / 1.7) ** 2 / (1 + GAMMAS) ** 2).sum(-1))


CASES = {
    "linear": (jk.Linear(), pairwise.linear_kernel),
    "poly": (jk.Polynomial(3, 0.4, 2), lambda X, Z: pairwise.polynomial_kernel(X, Z, 3, 0.4, 2)),
    "sigmoid": (jk.Sigmoid(0.2, -1), lambda X, Z: pairwise.sigmoid_kernel(X, Z, 0.2, -1)),
    "rbf": (jk.RBF(1), lambda X, Z: pairwise.rbf_kernel(X, Z, 1)),
    "rbf per feature": (jk.RBF(GAMMAS), gp.RBF((2 * GAMMAS) ** -0.5)),
    **{
        f"matern {nu}": (jk.Matern(nu, GAMMAS), gp.Matern((2 * GAMMAS) ** -0.5, nu=nu))
        for nu in (0.5, 1.5, 2.5)
    },
    "laplacian": (jk.Laplacian(0.3), lambda X, Z: pairwise.laplacian_kernel(X, Z, 0.3)),
    "rational quadratic": (jk.RationalQuadratic(1.3, 0.7), gp.RationalQuadratic(1.3, 0.7)),
    "periodic": (jk.Periodic(1 + GAMMAS, 1.7), _periodic),
    "cosine": (jk.Cosine(), pairwise.cosine_similarity),
    "chi2": (jk.Chi2(0.6), lambda X, Z: pairwise.chi2_kernel(X, Z, 0.6)),
    "additive chi2": (jk.AdditiveChi2(), pairwise.additive_chi2_kernel),
    "tanimoto": (jk.Tanimoto(), lambda X, Z: X @ Z.T / (cdist(X, Z, "sqeuclidean") + X @ Z.T)),
    "columns": (
        jk.RBF([0.3, 0.6]).on([0, -1]) + jk.Linear().on(slice(1, 3)),
        lambda X, Z: rbf(X[:, ::4], Z[:, ::4], [0.3, 0.6]) + X[:, 1:3] @ Z[:, 1:3].T,
    ),
    "warped": (jk.Warped(jk.RBF(0.5), jnp.log1p), lambda X, Z: rbf(np.log1p(X), np.log1p(Z), 0.5)),
    "network": (jk.Warped(jk.RBF(3), NETWORK), lambda X, Z: rbf(_network(X), _network(Z), 3)),
    "composite": (
        np.float64(2) * jk.RBF(0.3) * jk.Linear() + 0.5,
        lambda X, Z: 2 * rbf(X, Z, 0.3) * (X @ Z.T) + 0.5,
    ),
    "user": (Cauchy(), lambda X, Z: (1 + pairwise.euclidean_distances(X, Z) ** 2 / 2) ** -2),
}
INDEFINITE = [CASES["sigmoid"][0], CASES["additive chi2"][0]]
