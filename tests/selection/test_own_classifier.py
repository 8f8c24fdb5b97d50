"""A classifier that is written against the public interface alone."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.oracles import assert_gradient, blobs, rbf


class Densities(NamedTuple):
    kernel: jk.Kernel
    X: jax.Array
    members: jax.Array

    def decision_function(self, Z):
        return jnp.log(self.kernel(Z, self.X) @ self.members + 1e-9)

    def predict(self, Z):
        return self.decision_function(Z).argmax(1)


class Parzen(jk.Model):
    """Each class's kernel density, times its frequency."""

    kernel: jk.Kernel
    classes: int = 3

    task: ClassVar[jk.Task] = jk.Task.CLASSIFICATION

    def fit(self, X, y, sample_weight=None):
        weight = jnp.ones(len(X)) if sample_weight is None else sample_weight
        return Densities(self.kernel, X, weight[:, None] * jax.nn.one_hot(y, self.classes))


X, LABELS = blobs(120, 3)
MODEL = Parzen(jk.RBF(0.5))


def test_held_out_decisions_are_those_of_refits():
    matrix = rbf(X, X, 0.5) - np.eye(len(X))
    expected = np.log(matrix @ np.eye(3)[LABELS] + 1e-9)
    assert_allclose(jk.loo_predict(MODEL, X, LABELS), expected, 1e-6, 1e-6)


def test_its_loss_is_the_cross_entropy_at_the_best_temperature(x64):
    scores = np.asarray(jk.cv_predict(MODEL, X, LABELS))
    margins = scores[np.arange(len(X)), LABELS, None] - scores
    losses = [
        np.mean(np.log(np.exp(-s * margins).sum(1)) + s * margins.sum(1) / 2 / (len(X) + 2))
        for s in np.linspace(0.1, 8, 4000)
    ]
    assert_allclose(jk.cv_loss(MODEL, X, LABELS), min(losses), 1e-5)
    assert_gradient(lambda kernel: jk.cv_loss(Parzen(kernel), X, LABELS), MODEL.kernel)


def test_tune_beats_a_grid():
    result = jk.tune(Parzen(jk.RBF(1e3)), X, LABELS)
    grid = jk.loss_surface(MODEL, X, LABELS, {"kernel__gamma": np.logspace(-2, 2, 9)})
    assert result.loss <= 1.002 * grid.min()
    densities = rbf(X, X, result.model.kernel.gamma) @ np.eye(3)[LABELS]
    assert_array_equal(result.fitted.predict(X), densities.argmax(1))


def test_its_folds_are_stratified_and_its_labels_checked():
    rare = np.where(np.arange(120) < 5, 2, LABELS % 2)
    assert jk.cv_predict(MODEL, X, rare)[:5, 2].min() > np.log(1e-8)
    with pytest.raises(ValueError, match="labels 0 to"):
        jk.cv_loss(MODEL, X, LABELS + 0.5)
