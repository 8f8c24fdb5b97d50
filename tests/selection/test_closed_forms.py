"""The host's closed-form slopes are those of the objective that JAX would trace."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.kernels.white import White
from jaxkern.models.losses import MarginLoss
from jaxkern.models.white_process import WhiteProcess
from jaxkern.params import hyperparameters, per_row, replace
from jaxkern.selection import objectives
from jaxkern.selection.folds import make_splits
from jaxkern.selection.objectives import Evaluator, Marginal
from jaxkern.selection.validation import Validation
from tests.kernels.zoo import Cauchy
from tests.oracles import blobs, wave

pytestmark = pytest.mark.usefixtures("x64")

ROWS = 60
X, Y = wave(ROWS)
LABELS = 1.0 * blobs(ROWS, 3)[1]
WEIGHT = np.where(np.arange(ROWS) % 11 == 3, 0, np.linspace(0.3, 2, ROWS))
TWO = np.c_[Y, Y**2 + 5]
KERNEL = jk.RBF([0.2, 0.5, 0.1])
OVERLAPPING = [(np.r_[0:40, 5], np.arange(35, 50)), (np.arange(20, 60), np.arange(25))]


def skewed(y, prediction):
    """Its slope and the residual differ in sign on some rows."""
    return (y - prediction - 0.3) ** 2 + 0.1 * jnp.abs(prediction)


def held_out(model, y, cv, loss=None, X=X, weight=WEIGHT):
    splits = cv and make_splits(cv, len(X), None, model.strata(y))
    return model, Validation.of(model, (X, y, weight, weight[::-1].copy()), splits, loss)


def likelihood(model, y, cautious=False):
    return model, Marginal.of(model, X, y, WEIGHT, cautious)


def one_hot(labels):
    return 2.0 * (labels[:, None] == np.arange(3)) - 1


PROCESS = jk.GaussianProcess(KERNEL, 0.2, 1.7, [0.1, 4.0])
CASES = {
    "leave-one-out": held_out(jk.Ridge(KERNEL, 0.1), Y, None),
    "intercept": held_out(
        jk.Ridge(jk.Matern(gamma=0.3) + 2 * Cauchy(), 0.1, True), TWO, None, skewed
    ),
    "classes": held_out(
        jk.Ridge(KERNEL, 0.1, True), one_hot(LABELS), None, MarginLoss(balanced=True)
    ),
    "refits": held_out(jk.Ridge(KERNEL, 0.1, True), TWO, OVERLAPPING, skewed),
    "many refits": held_out(jk.Ridge(KERNEL, 0.1), Y, OVERLAPPING * 4),
    "one inverse": held_out(jk.Ridge(KERNEL, 0.1, True), TWO, 7),
    "process left out": held_out(PROCESS, TWO, None),
    "process in folds": held_out(jk.GaussianProcess(KERNEL, 0.1 + Y**2, 1.7, 0.3), Y, 3),
    "likelihood": likelihood(PROCESS, TWO),
    "white noise": likelihood(WhiteProcess(KERNEL + jk.Linear() * White(0.1), 0.01, 1.7), Y),
    "classifier": held_out(jk.SVMClassifier(KERNEL, 2.0, tol=1e-9), LABELS, 2),
    "ranking": held_out(
        jk.SVMClassifier(KERNEL, 0.01, tol=1e-9), 1.0 * (Y > 0), 2, MarginLoss(ranking=True)
    ),
    "regressor": held_out(jk.SVMRegressor(KERNEL, 0.7, 0.2, tol=1e-9), Y, 2),
    "one class": held_out(jk.OneClass(KERNEL, 0.3, tol=1e-9), Y, 2),
}


def free_values(model):
    return {n: one.value for n, one in hyperparameters(model).items() if n not in per_row(model)}


def differences(objective, model, name, value):
    """The slope along the hyperparameter's own value."""
    ahead, behind = (
        objective.measure(replace(model, {name: np.asarray(value * (1 + step))}))[0]
        for step in (1e-5, -1e-5)
    )
    return (ahead - behind) / 2e-5


@pytest.mark.parametrize(("model", "objective"), CASES.values(), ids=CASES)
def test_slopes_equal_finite_differences_and_the_loss_a_traced_one(model, objective, spy):
    values, traced = free_values(model), spy(objectives, "_value_and_gradient")
    found = objective.evaluate(model, values)
    for name, slope in found.slopes().items():
        expected = differences(objective, model, name, values[name])
        assert_allclose(np.sum(slope * values[name]), expected, 2e-4, 2e-6, err_msg=name)
    assert not traced
    assert_allclose(found.loss, jax.jit(lambda model: objective(model)[0])(model), 1e-7)


@pytest.mark.parametrize("cv", [None, 2, "likelihood"])
def test_slopes_on_several_tiles(cv):
    (X, y), model = wave(1100), jk.GaussianProcess(KERNEL, 0.2)
    weight = np.ones(1100)
    if cv == "likelihood":
        objective = Marginal.of(model, X, y, weight)
    else:
        objective = held_out(model, y, cv, X=X, weight=weight)[1]
    gamma = KERNEL.gamma
    slope = objective.evaluate(model, {"kernel__gamma": gamma}).slopes()["kernel__gamma"]
    assert_allclose(slope @ gamma, differences(objective, model, "kernel__gamma", gamma), 1e-5)


def test_the_barrier_pushes_the_noise_up():
    model = jk.GaussianProcess(jk.RBF(1e-3), 1e-15)
    objective = Marginal.of(model, X, X[:, 0], np.ones(ROWS), cautious=True)
    bare = Marginal.of(model, X, X[:, 0], np.ones(ROWS))
    found, plain = (one.evaluate(model, {"noise": model.noise}) for one in (objective, bare))
    excess = np.sqrt((found.loss - plain.loss) / (30 * ROWS))
    assert excess > 0
    slope = (found.slopes()["noise"] - plain.slopes()["noise"]) * model.noise
    assert_allclose(slope, -60 * ROWS * excess, 1e-6)


def test_many_support_vectors_need_no_shared_matrix(monkeypatch):
    model, objective = CASES["classifier"]
    expected = objective.evaluate(model, free_values(model)).slopes()
    monkeypatch.setattr("jaxkern.qp.pullback._MOST_STORED", 0)
    monkeypatch.setattr("jaxkern.qp.pullback.gram", None)
    for name, slope in objective.evaluate(model, free_values(model)).slopes().items():
        assert_allclose(slope, expected[name], 1e-7)


def test_an_earlier_evaluation_is_repeated_for_its_slopes(spy):
    (model, objective), evaluator = CASES["leave-one-out"], Evaluator()
    values, calls = free_values(model), spy(Validation, "evaluate")
    first, second = (evaluator.evaluate(objective, model, values, None) for _ in range(2))
    latest = second.slopes()
    assert len(calls) == 2
    assert_allclose(first.slopes()["alpha"], latest["alpha"])
    assert len(calls) == 3


class Doubling:
    def fit(self, X, y, sample_weight=None):
        return super().fit(X, 2 * y, sample_weight)


@pytest.mark.parametrize("base", [jk.Ridge, jk.SVMRegressor])
@pytest.mark.parametrize("predict", [jk.cv_predict, jk.loo_predict])
def test_a_subclass_with_its_own_fit_is_refitted(base, predict):
    kind = type("Doubled", (Doubling, base), {})
    expected = predict(base(KERNEL), X[:20], 2 * Y[:20])
    assert_allclose(predict(kind(KERNEL), X[:20], Y[:20]), expected, atol=5e-3)


def test_a_subclass_with_its_own_noise_has_its_slope():
    class Spreading(jk.GaussianProcess):
        growth: float = jk.positive(default=1.0)

        def row_noise(self, X):
            return self.noise * (1 + self.growth * X[:, 0] ** 2)

    model, objective = likelihood(Spreading(KERNEL), Y)
    slope = objective.evaluate(model, {"growth": model.growth}).slopes()["growth"]
    assert_allclose(slope, differences(objective, model, "growth", model.growth), 1e-6)


@pytest.mark.parametrize("kind", [jk.Ridge, jk.GaussianProcess, jk.SVMRegressor])
def test_what_is_fixed_needs_no_derivative(kind):
    class Bent(jk.Kernel):
        key: jax.Array
        shape: float = 2.0

        def pair(self, x, z):
            x, z = (jax.scipy.special.betainc(self.shape, 2, jax.nn.sigmoid(v)) for v in (x, z))
            return jnp.exp(-5 * jnp.sum((x - z) ** 2))

    result = jk.tune(kind(Bent(jax.random.key(0)) * jk.RBF()), X, Y, fixed=["kernel__k1"])
    assert result.model.kernel.k1.shape == 2 and result.converged


def test_a_loss_that_is_only_evaluated_needs_no_derivative():
    def halvings(y, prediction):
        return jax.lax.while_loop(lambda e: e > 0.1, lambda e: e / 2, abs(y - prediction))

    assert 0 < jk.loo_loss(jk.Ridge(KERNEL), X, Y, loss=halvings) <= 0.1
