import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxkern as jk
from tests.oracles import rmse, wave

X, y = wave(150)
X_TEST, Y_TEST = wave(1000, seed=1)
MODEL = jk.Ridge(jk.RBF(gamma=1), alpha=1)


def error_of(result, X=X_TEST, y=Y_TEST):
    return rmse(result.fitted.predict(X), y)


def optimum(X, y):
    def loss(point):
        return np.log(jk.loo_loss(jk.Ridge(jk.RBF(np.exp(point[0])), np.exp(point[1])), X, y))

    return np.exp(minimize(loss, [-1, -3], method="Nelder-Mead", options={"xatol": 0.02}).fun)


@pytest.fixture(scope="module")
def tuned():
    return jk.tune(MODEL, X, y)


@pytest.mark.parametrize(("n", "slack"), [(150, 1.001), (900, 1.01)])
def test_finds_the_optimum(n, slack):
    X, y = wave(n)
    result = jk.tune(MODEL, X, y)
    assert result.converged and not result.at_bounds
    assert result.loss <= slack * optimum(X, y)
    assert_allclose(result.loss, jk.loo_loss(result.model, X, y), 1e-9)
    assert_allclose(result.fitted.coef, result.model.fit(X, y).coef)
    history = pd.DataFrame(result.history)
    assert {"seconds", "rows", "loss", "penalty", "alpha", "kernel__gamma"} <= set(history)
    assert history.rows.iloc[-1] == n


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e6, 1e6), (1e-6, 1), (1, 1e-8)])
def test_units_do_not_matter(x_unit, y_unit, tuned):
    assert_allclose(jk.tune(MODEL, X * x_unit, y * y_unit).loss, tuned.loss * y_unit**2, 2e-3)


class Bump(jk.Kernel):
    gamma: float

    def pair(self, x, z):
        return jnp.exp(-self.gamma * jnp.sum((x - z) ** 2))


@pytest.mark.parametrize("kind", [jk.RBF, Bump])
@pytest.mark.parametrize("gamma", [1e4, 1e-9])
def test_start_on_a_plateau(kind, gamma, tuned):
    assert_allclose(jk.tune(jk.Ridge(kind(gamma)), X, y).loss, tuned.loss, 2e-3)


def test_signal_that_a_subsample_cannot_see():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(1700, 2))
    y = np.sin(55 * X[:, 0]) * np.sin(55 * X[:, 1])
    assert jk.tune(MODEL, X, y).loss < 0.2 * y.var()


@pytest.mark.parametrize("cv", [None, 5])
def test_copies_are_held_out_together(cv, tuned):
    result = jk.tune(MODEL, np.tile(X, (2, 1)), np.tile(y, 2), cv=cv)
    assert error_of(result) < 1.05 * error_of(tuned)


@pytest.mark.parametrize(
    ("settings", "levels", "noise"),
    [
        ([[0], [1], [2], [5], [10]], [0, 3, 1, 4, 2], 0.1),
        ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0], 0),
    ],
)
def test_replicates_are_fitted(settings, levels, noise):
    y = np.repeat(levels, 20) + noise * np.random.default_rng(0).normal(size=20 * len(levels))
    result = jk.tune(MODEL, np.repeat(settings, 20, axis=0), y)
    assert_allclose(result.fitted.predict(settings), levels, atol=0.08)


def test_near_copies_with_groups():
    X, y = wave(80, noise=0.4)
    copies = np.repeat(X, 8, axis=0) + 1e-3 * np.random.default_rng(1).normal(size=(640, 3))
    result = jk.tune(MODEL, copies, np.repeat(y, 8), groups=np.repeat(np.arange(80), 8))
    assert 0.65 < result.loss / error_of(result, *wave(1000, noise=0.4, seed=1)) ** 2 < 1.5


def test_zero_weight_drops_the_row(tuned):
    weight = np.r_[np.ones(150), 0]
    result = jk.tune(MODEL, np.vstack([X, [1e3, 0, 0]]), np.r_[y, 1e6], sample_weight=weight)
    assert_allclose(result.fitted.predict(X_TEST), tuned.fitted.predict(X_TEST), atol=1e-7)


@pytest.mark.parametrize("ard", [False, True])
def test_awkward_data(ard):
    model, order = jk.Ridge(jk.RBF(), fit_intercept=True), np.argsort(y)
    assert error_of(jk.tune(model, X[order], y[order], ard=ard, cv=5)) < 0.3
    constant_column = jk.tune(model, np.c_[X[:, ::2], np.full(150, 0.1)], y, ard=ard)
    assert error_of(constant_column, np.c_[X_TEST[:, ::2], np.full(1000, 0.1)]) < 0.2
    assert_allclose(jk.tune(model, X, np.full(150, 0.7), ard=ard).fitted.predict(X_TEST), 0.7)
    assert error_of(jk.tune(model, X[:5], y[:5], ard=ard)) < 2
    wide, targets = wave(20, 60)
    assert error_of(jk.tune(model, wide, targets, ard=ard), *wave(200, 60, seed=1)) < 1.3


def test_integer_and_boolean_features():
    result = jk.tune(MODEL, X > 0, (X[:, 0] > 0).astype(int))
    assert error_of(result, X_TEST > 0, X_TEST[:, 0] > 0) < 0.01


def test_ard_switches_noise_columns_off():
    def sample(n, seed):
        rng = np.random.default_rng(seed)
        X = rng.uniform(size=(n, 25))
        y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2
        return X, y + 10 * X[:, 3] + 5 * X[:, 4] + rng.normal(size=n)

    model, test = jk.Ridge(jk.RBF(), fit_intercept=True), sample(1000, 1)
    shared, each = (jk.tune(model, *sample(390, 0), ard=ard) for ard in (False, True))
    gamma = each.model.kernel.gamma
    assert np.median(gamma[5:]) < gamma[:3].min() / 5
    assert error_of(each, *test) < 0.7 * error_of(shared, *test)
    assert each.history[-1]["penalty"] > 0


def test_backs_off_from_a_failed_factorisation():
    def objective(model, X, y):
        return jk.loo_loss(model, X, y) * jnp.where(model.alpha < 0.02, jnp.nan, 1)

    result = jk.tune(MODEL, X, y, objective=objective)
    assert any(np.isnan(row["loss"]) for row in result.history)
    assert 0.02 <= result.model.alpha < 0.03


def test_sigmoid_kernel_ends_on_a_solvable_model():
    assert jk.tune(jk.Ridge(jk.Sigmoid(), fit_intercept=True), X, y).loss < y.var()


def test_hopeless_model_names_the_cause():
    with pytest.raises(jk.SolveError, match="overflow"):
        jk.tune(jk.Ridge(jk.Polynomial(30)), 1e6 * X, y, fixed=["kernel__gamma"])


def test_float32_input_is_tuned_in_float64():
    X32 = X.astype("f4")
    result = jk.tune(jk.Ridge(jk.RBF(0.01), 1e-7), X32, X32[:, 0], fixed=["alpha"])
    assert result.fitted.coef.dtype == np.float64
    assert result.loss < 1e-5


def test_float32_on_request(tuned):
    result = jk.tune(MODEL, X, y, dtype="float32")
    assert result.fitted.coef.dtype == np.float32
    assert_allclose(result.loss, tuned.loss, 0.01)


def test_fixed_and_bounds():
    result = jk.tune(MODEL, X, y, fixed=["alpha"], bounds={"kernel__gamma": (2, 5)})
    assert result.model.alpha == 1
    assert result.model.kernel.gamma == pytest.approx(2, rel=1e-15)
    assert result.at_bounds == ["kernel__gamma"]
    assert "kernel__gamma" in result.message


def test_zero_stays_fixed_unless_bounded():
    model = jk.Ridge(jk.Polynomial(3, coef0=0))
    assert jk.tune(model, X, y).model.kernel.coef0 == 0
    assert jk.tune(model, X, y, bounds={"kernel__coef0": (0, 10)}).model.kernel.coef0 > 0


def test_candidates_and_composite_kernels(tuned):
    result = jk.tune([jk.Ridge(jk.Linear()), jk.Ridge(jk.RBF() + 2.0 * jk.Linear())], X, y)
    assert isinstance(result.model.kernel, jk.Sum)
    assert result.loss < tuned.loss * 1.002
    assert {row["candidate"] for row in result.history} == {0, 1}


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()])
def test_any_optax_optimizer(optimizer, tuned):
    result = jk.tune(MODEL, X, y, optimizer=optimizer, max_steps=400)
    assert_allclose(result.loss, tuned.loss, 5e-3)


def test_says_when_it_stops_early():
    with pytest.warns(jk.ConvergenceWarning, match="max_steps=1"):
        assert not jk.tune(MODEL, X, y, max_steps=1).converged
    seen, (X_more, y_more) = [], wave(900)
    result = jk.tune(MODEL, X_more, y_more, callback=lambda row: seen.append(row) or len(seen) == 3)
    assert len(seen) == 3 and not result.converged and "callback" in result.message
    assert_allclose(result.loss, jk.loo_loss(result.model, X_more, y_more))


def test_progress_bar(capsys):
    jk.tune(MODEL, X, y)
    assert capsys.readouterr() == ("", "")
    jk.tune(MODEL, X, y, progress=True)
    assert "tuning" in capsys.readouterr().err


def test_objective_may_be_negative(tuned):
    result = jk.tune(MODEL, X, y, objective=lambda *args: jnp.log(jk.loo_loss(*args)))
    assert_allclose(np.exp(result.loss), tuned.loss, 5e-3)


class Smoother(eqx.Module):
    """A model that the package has never heard of."""

    width: float
    data: tuple | None = None

    def fit(self, X, y, sample_weight=1.0):
        return Smoother(self.width, (X, y, sample_weight * jnp.ones(len(y))))

    def predict(self, X_new):
        X, y, weight = self.data
        closeness = jk.RBF(self.width**-2)(X_new, X) * weight[None] + 1e-30
        return closeness @ y / closeness.sum(1)


def test_a_model_from_outside():
    result = jk.tune(Smoother(30.0), X, y)
    widths = np.geomspace(0.1, 3, 30)
    assert result.loss <= 1.001 * jk.loss_surface(Smoother(1.0), X, y, {"width": widths}).min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": ["gama"]}, r"'gama'.*\['kernel__gamma', 'alpha'\]"),
        ({"bounds": {"alpha": (2, 1)}}, "wrong order"),
        ({"bounds": {"alpha": (-1, 1)}}, "alpha is positive"),
        ({"bounds": {"alpha": 1}}, r"must be \(low, high\)"),
        ({"objective": jk.loo_loss, "groups": np.arange(150)}, "no effect"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jk.tune(MODEL, X, y, **options)
