"""Mean functions, and a process's leave-one-out deviations."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.boundary import float64_scope
from jaxkern.params import hyperparameters, replace
from jaxkern.selection.problem import Problem
from tests.oracles import assert_gradient, rbf, wave

pytestmark = pytest.mark.usefixtures("unoptimised")

X, y = wave(40)
QUERIES, WEIGHT = wave(5, seed=1)[0], np.r_[0, np.linspace(0.5, 2, 39)]
SLOPES = np.array([0.5, -1.0, 2.0])
solvers = pytest.mark.parametrize("solver", [None, jk.Nystrom(9)], ids=["exact", "sparse"])


class Trend(eqx.Module):
    slopes: jax.Array
    offset: jax.Array

    def __call__(self, x):
        return x @ self.slopes + self.offset


def process(mean, solver=None):
    return jk.GaussianProcess(jk.RBF(0.3), 0.1, 1.5, mean, solver)


@solvers
def test_a_mean_function_is_subtracted_and_added_back(solver):
    model, plain = process(lambda x: x @ SLOPES, solver), process(0, solver)
    fitted, rest = pickle.loads(pickle.dumps(model.fit(X, y))), y - X @ SLOPES
    expected = plain.fit(X, rest)
    np.testing.assert_allclose(
        fitted.predict(QUERIES), expected.predict(QUERIES) + QUERIES @ SLOPES
    )
    np.testing.assert_allclose(fitted.variance(QUERIES), expected.variance(QUERIES))
    np.testing.assert_allclose(jk.marginal_loss(model, X, y), jk.marginal_loss(plain, X, rest))
    found, left = (jk.loo_predict(m, X, t, return_std=True) for m, t in [(model, y), (plain, rest)])
    np.testing.assert_allclose(found, (left[0] + X @ SLOPES, left[1]))


@pytest.mark.parametrize(
    ("solver", "scoring"),
    [
        (None, {}),
        (None, {"objective": jk.loo_loss}),
        (None, {"cv": 3}),
        (None, {"cv": 8}),
        (jk.Nystrom(9), {}),
        (jk.Nystrom(9), {"objective": jk.loo_loss}),
    ],
)
def test_a_search_gets_the_slopes_of_the_mean(solver, scoring):
    model, Y = process(Trend(SLOPES, np.array(0.3)), solver), np.column_stack([y, y**2])
    values = {name: found.value for name, found in hyperparameters(model).items()}
    moves = {name: 1e-6 * value for name, value in values.items() if name.startswith("mean")}
    assert len(moves) == 2
    with float64_scope():
        objective = Problem.of([model], (X, Y, WEIGHT), **scoring).stage().objective
        slopes = objective.evaluate(model, values).slopes()
        for name, move in moves.items():
            moved = ({name: np.asarray(values[name] + sign * move)} for sign in (1, -1))
            ahead, behind = (
                objective.evaluate(replace(model, one), values | one).loss for one in moved
            )
            np.testing.assert_allclose(np.sum(slopes[name] * move), (ahead - behind) / 2, 1e-5)


def test_a_network_with_a_mean_for_each_target_is_differentiable(x64):
    network, Y = eqx.nn.Linear(3, 2, key=jax.random.key(0)), np.column_stack([y, y**2])
    assert_gradient(lambda model: model.fit(X, Y).predict(QUERIES).sum(), process(network))


@solvers
def test_tuning_finds_a_trend_in_raw_units(solver):
    rng = np.random.default_rng(0)
    years = rng.uniform(1960, 2000, (120, 1))
    targets = 3e6 + 2e4 * years[:, 0] + 1e4 * np.sin(years[:, 0] / 3) + rng.normal(0, 500, 120)
    model = jk.GaussianProcess(jk.RBF(), mean=Trend(np.zeros(1), np.zeros(())), solver=solver)
    fitted = jk.tune(model, years, targets).fitted
    np.testing.assert_allclose(fitted.predict([2100.0]), 3e6 + 2e4 * 2100, atol=2e5)
    assert fitted.noise < 2e3**2
    assert not jk.tune(model, years, targets, fixed=["mean"]).model.mean.slopes.any()


def test_deviations_equal_refits():
    mean, std = jk.loo_predict(process(0.4), X, y, sample_weight=WEIGHT, return_std=True)
    assert std[0] == np.inf
    covariance = 1.5 * rbf(X, X, 0.3)[1:, 1:] + np.diag(0.1 / WEIGHT[1:])
    for row in range(39):
        rest = np.delete(np.arange(39), row)
        gain = np.linalg.solve(covariance[np.ix_(rest, rest)], covariance[rest, row])
        np.testing.assert_allclose(mean[1 + row], 0.4 + gain @ (y[1:][rest] - 0.4))
        variance = covariance[row, row] - gain @ covariance[rest, row]
        np.testing.assert_allclose(std[1 + row] ** 2, variance)


@solvers
def test_deviations_are_differentiable(solver, x64):
    def total(model):
        return jk.loo_predict(model, X, y, sample_weight=WEIGHT, return_std=True)[1][1:].sum()

    np.testing.assert_allclose(jax.jit(total)(process(0.4, solver)), total(process(0.4, solver)))
    assert_gradient(total, process(0.4, solver))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.loo_predict(jk.Ridge(jk.RBF()), X, y, return_std=True), "GaussianProcess"),
        (lambda: process(lambda x: x).fit(X, y), "mean has 3 values, but y has 1"),
        (lambda: process(lambda x: jnp.log(x[0])).fit(X, y), "mean function is NaN"),
        (lambda: jk.tune(process(lambda x: jnp.log(x[0])), X, y), "mean function is NaN"),
        (lambda: process(lambda x: jnp.log(x[0])).fit(abs(X), y).predict(X), "function is NaN"),
        (lambda: process("linear"), "mean must be numeric"),
    ],
)
def test_errors_name_their_cause(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
