import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm
from sklearn import gaussian_process as theirs
from sklearn.linear_model import LogisticRegression

import jaxkern as jk
from jaxkern.kernels.white import White
from jaxkern.models.latent_posterior import log_probabilities
from jaxkern.params import hyperparameters, replace
from jaxkern.selection.problem import Problem
from tests.oracles import blobs

X, LABELS = blobs(45, 3, spread=0.7)
Y, Z = 1 * (LABELS == 1), X[:9] + 0.3
WEIGHT = np.random.default_rng(0).integers(0, 4, len(X)).astype(float)
MODEL = jk.GaussianProcessClassifier(jk.RBF(0.5), 3.0, 0.4)


@pytest.mark.parametrize("amplitude", [0.01, 3, 1e4])
@pytest.mark.parametrize("y", [Y, LABELS], ids=["two", "three"])
def test_posterior_and_likelihood_equal_scikit_learns(y, amplitude):
    model = jk.GaussianProcessClassifier(jk.RBF(0.5), amplitude)
    fit, kernel = model.fit(X, y), amplitude * theirs.kernels.RBF(1)
    peer = theirs.GaussianProcessClassifier(kernel, optimizer=None).fit(X, y)
    parts = getattr(peer.base_estimator_, "estimators_", [peer.base_estimator_])
    mean, variance = np.stack([part.latent_mean_and_variance(Z) for part in parts], -1)
    assert_allclose(fit.decision_function(Z), mean.squeeze(), atol=1e-6)
    assert_allclose(fit.variance(Z), variance.squeeze(), atol=1e-6)
    assert_allclose(fit.predict_proba(Z), peer.predict_proba(Z), atol=1e-3)
    assert_array_equal(fit.predict(Z), fit.predict_proba(Z).argmax(1))
    likelihood = len(parts) * peer.log_marginal_likelihood_value_
    assert jk.marginal_loss(model, X, y) == pytest.approx(-likelihood, abs=1e-6)


def test_linear_mode_is_logistic_regression():
    fit = jk.GaussianProcessClassifier(jk.Linear()).fit(X, 2 * Y - 1, WEIGHT)
    peer = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    peer.fit(X, 2 * Y - 1, WEIGHT)
    assert_allclose(fit.decision_function(Z), peer.decision_function(Z), atol=1e-8)
    assert_array_equal(fit.predict(Z), peer.predict(Z))


@pytest.mark.parametrize(("mean", "deviation"), [(0.3, 0.01), (-2, 1), (5, 8), (-25, 1)])
def test_probability_is_the_integral(mean, deviation):
    def integrand(z):
        return expit(mean + deviation * z) * norm.pdf(z)

    expected = quad(integrand, -12, 12, epsabs=0, epsrel=1e-10)[0]
    found = log_probabilities(np.array([mean], float), np.array([deviation**2]))
    assert np.exp(found[0, 1]) == pytest.approx(expected, rel=1e-6, abs=0)


def test_weights_repeat_and_drop_rows():
    repeated = X.repeat(WEIGHT.astype(int), 0), LABELS.repeat(WEIGHT.astype(int))
    found = MODEL.fit(X, LABELS, WEIGHT).predict_proba(Z)
    assert_allclose(found, MODEL.fit(*repeated).predict_proba(Z), atol=1e-9)
    loss = jk.marginal_loss(MODEL, X, LABELS, sample_weight=WEIGHT)
    assert loss == pytest.approx(jk.marginal_loss(MODEL, *repeated), abs=1e-8)


def test_leave_one_out_equals_refits():
    rows, y = X[:12], Y[:12]
    fits = (MODEL.fit(np.delete(rows, i, 0), np.delete(y, i)) for i in range(12))
    expected = np.array([fit.decision_function(rows)[i] for i, fit in enumerate(fits)])
    assert_allclose(jk.loo_predict(MODEL, rows, y), expected, atol=1e-8)
    loss = np.logaddexp(0, (1 - 2 * y) * expected).mean()
    assert jk.loo_loss(MODEL, rows, y) == pytest.approx(loss)


def differences(function, model):
    def slope(name, value, step):
        ahead, behind = (function(replace(model, {name: value + s})) for s in (step, -step))
        return (ahead - behind) / 2e-5

    return {
        name: [slope(name, value, 1e-5 * step.reshape(value.shape)) for step in np.eye(value.size)]
        for name, (value, *_) in hyperparameters(model).items()
    }


@pytest.mark.usefixtures("x64", "unoptimised")
@pytest.mark.parametrize(("objective", "y"), [(jk.marginal_loss, Y), (jk.cv_loss, LABELS)])
def test_gradients_equal_finite_differences(objective, y):
    def loss(model):
        return objective(model, X, y, sample_weight=WEIGHT)

    model = dataclasses.replace(MODEL, kernel=jk.RBF(0.5) + White(0.2))
    value, gradient = jax.jit(jax.value_and_grad(loss))(model)
    assert_allclose(value, loss(model), 1e-9)
    for name, expected in differences(loss, model).items():
        assert_allclose(hyperparameters(gradient)[name].value, expected[0], 1e-6, err_msg=name)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("objective", [jk.marginal_loss, jk.cv_loss])
@pytest.mark.parametrize(("y", "mean"), [(Y, 0.4), (LABELS, 0.4), (LABELS, [-1.0, 0.0, 0.5])])
def test_closed_form_slopes_equal_finite_differences(objective, y, mean):
    model = jk.GaussianProcessClassifier(jk.RBF(0.5) + White(0.2), 3.0, mean)
    stage = Problem.of([model], (X, 1.0 * y, WEIGHT), objective=objective).stage().objective
    values = {name: found.value for name, found in hyperparameters(model).items()}
    starts = stage.evaluate(replace(model, {"amplitude": np.array(300.0)}), values).starts
    slopes = stage.evaluate(model, values, starts).slopes()
    for name, expected in differences(lambda one: stage.measure(one)[0], model).items():
        assert_allclose(slopes[name].ravel(), expected, 1e-6, 1e-9, err_msg=name)


@pytest.mark.usefixtures("x64", "unoptimised")
def test_a_weight_of_zero_has_its_derivative():
    def loss(weight):
        return jk.marginal_loss(MODEL, X, Y, sample_weight=weight)

    step = 1e-7 * (np.arange(len(X)) == WEIGHT.argmin())
    found = jax.jit(jax.grad(loss))(WEIGHT)[WEIGHT.argmin()]
    assert_allclose(found, (loss(WEIGHT + step) - loss(WEIGHT)) / 1e-7, 1e-5)


@pytest.mark.usefixtures("unoptimised")
def test_traced_fits_equal_direct_ones_and_fail_as_nan():
    def probabilities(amplitude, y):
        model = jk.GaussianProcessClassifier(MODEL.kernel, amplitude, MODEL.mean, n_classes=3)
        return model.fit(X, y).predict_proba(Z)

    amplitudes, labels = np.array([3.0, -1.0, 3.0]), np.stack([LABELS, LABELS, LABELS + 1])
    found = jax.jit(jax.vmap(probabilities))(amplitudes, labels)
    assert_allclose(found[0], MODEL.fit(X, LABELS).predict_proba(Z), atol=1e-6)
    assert np.isnan(found[1:]).all()


@pytest.mark.usefixtures("unoptimised")
def test_a_fit_is_differentiable_in_its_queries():
    fit, step = MODEL.fit(X, Y), 1e-5 * np.eye(X.shape[1])[0]
    found = jax.jit(jax.grad(lambda Z, fit: fit.predict_proba(Z)[:, 1].sum()))(np.float32(Z), fit)
    expected = (fit.predict_proba(Z + step) - fit.predict_proba(Z - step))[:, 1] / 2e-5
    assert_allclose(found[:, 0], expected, atol=1e-5)


def test_other_solver_and_precision_agree():
    expected = MODEL.fit(X, Y).predict_proba(Z)
    iterative = dataclasses.replace(MODEL, solver=jk.CG()).fit(X, Y)
    assert_allclose(iterative.predict_proba(Z), expected, atol=1e-7)
    single = MODEL.fit(np.float32(X), Y).predict_proba(np.float32(Z))
    assert single.dtype == np.float32
    assert_allclose(single, expected, atol=1e-4)


def test_tuning_finds_a_rare_class_in_unscaled_data_with_a_constant_column():
    rng = np.random.default_rng(0)
    rows = np.c_[1e6 * rng.uniform(-1, 1, (600, 2)) + 1.7e9, np.ones(600)]
    y = np.hypot(*(rows[:, :2] - 1.7e9).T) < 2.5e5
    frame = pd.DataFrame(rows, columns=list("abc"))
    found = jk.tune(jk.GaussianProcessClassifier(jk.RBF()), frame[:300], y[:300]).fitted
    predicted = np.asarray(found.predict(frame[300:]))
    assert predicted.dtype == bool and (predicted == y[300:]).mean() > 0.98
    assert predicted[y[300:]].mean() > 0.7
    with pytest.raises(ValueError, match="Column 0"):
        found.variance(frame[list("cba")])


@pytest.mark.parametrize(
    ("change", "y", "error", "message"),
    [
        ({}, 0 * Y, ValueError, "only one class"),
        ({}, Y + 0.5, ValueError, "labels 0 to"),
        ({}, np.c_[Y, Y], ValueError, "vector of labels"),
        ({"mean": [0.0, 1.0]}, Y, ValueError, "mean has 2 values"),
        ({"amplitude": 0}, Y, ValueError, "amplitude"),
        ({"solver": jk.Nystrom(5)}, Y, TypeError, "solver must be"),
        ({"kernel": jk.Sigmoid(5, -3)}, Y, jk.SolveError, "negative eigenvalues"),
        ({"kernel": jk.Polynomial(30, 1e12)}, Y, jk.SolveError, "overflow"),
    ],
)
def test_bad_input_names_its_cause(change, y, error, message):
    for call in (lambda model: model.fit(X, y), lambda model: jk.marginal_loss(model, X, y)):
        with pytest.raises(error, match=message):
            call(dataclasses.replace(MODEL, **change))
