"""`update` beside new fits, and the padding that lets a jitted function serve a growing fit."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern.solvers import cholesky
from tests.oracles import wave

pytestmark = pytest.mark.usefixtures("unoptimised")

X, Y = wave(600)
QUERIES = wave(7, seed=1)[0]
MODEL = jk.GaussianProcess(jk.RBF(0.5), noise=0.01, amplitude=2.0, mean=0.3)


def assert_same_process(found, expected, tolerance=1e-8):
    assert_array_equal(found.centers, expected.centers)
    assert found.coef.shape == expected.coef.shape
    assert_allclose(found.predict(QUERIES), expected.predict(QUERIES), atol=tolerance)
    assert_allclose(found.variance(QUERIES), expected.variance(QUERIES), atol=tolerance)


@pytest.mark.parametrize("kernel", [jk.RBF(0.5), jk.Linear() + jk.Matern(2.5)], ids=repr)
def test_an_extended_factor_is_that_of_a_new_fit(kernel, monkeypatch, spy):
    """The rows grow longer, cross from tile to tile, and overflow the factor."""
    monkeypatch.setattr(cholesky, "_FEW_ROWS_WHEN_FULL", 0)
    rows = X[np.argsort((X**2).sum(1))]
    model = jk.GaussianProcess(kernel, noise=0.01)
    fitted = model.fit(rows[:300], Y[:300])
    factorisations = spy(jk.Cholesky, "factorise")
    for start, stop in [(300, 301), (301, 330), (330, 370), (370, 371)]:
        fitted = fitted.update(rows[start:stop], Y[start:stop])
    assert not factorisations
    expected = model.fit(rows[:371], Y[:371])
    assert_same_process(fitted, expected)
    assert_allclose(fitted.cholesky_factor(), expected.cholesky_factor(), atol=1e-9)


@pytest.mark.parametrize("solver", [None, jk.CG(tol=1e-11)], ids=["Cholesky", "CG"])
@pytest.mark.parametrize("old", [5, 280])
def test_targets_weights_and_noise_by_row(solver, old):
    rng, new = np.random.default_rng(0), slice(old, old + 9)
    targets, noise = np.c_[Y, 1000 + Y**2], rng.uniform(0.01, 0.1, 600)
    weight = rng.uniform(0.5, 2, 600) * (np.arange(600) % 4 != 1)

    def fit(rows):
        model = jk.GaussianProcess(jk.RBF(0.5), noise[:rows], 2.0, [0.0, 1000.0], solver)
        return model.fit(X[:rows], targets[:rows], weight[:rows])

    fitted = fit(old).update(X[new], targets[new], weight[new], noise[new])
    assert_same_process(fitted, fit(old + 9), 1e-7)
    assert_array_equal(fitted.noise, noise[: old + 9])


def test_a_mean_function_is_taken_off_the_new_targets():
    fitted = jk.GaussianProcess(jk.RBF(0.5), 0.01, 2.0, lambda x: x[0] + 0.3).fit(X[:20], Y[:20])
    expected = MODEL.fit(X[:25], Y[:25] - X[:25, 0]).predict(QUERIES) + QUERIES[:, 0]
    assert_allclose(fitted.update(X[20:25], Y[20:25]).predict(QUERIES), expected, atol=1e-9)


def test_a_row_of_weight_zero_changes_nothing():
    fitted = MODEL.fit(X[:20], Y[:20])
    assert_allclose(fitted.update(X[20:21], [9.0], [0]).predict(QUERIES), fitted.predict(QUERIES))


def test_repeated_rows_with_almost_no_noise_do_not_drift():
    rows = np.r_[X[:280], X[:20] + 1e-7]
    model, targets = jk.GaussianProcess(jk.RBF(0.05), noise=1e-10), np.sin(rows[:, 0])
    fitted = model.fit(rows[:260], targets[:260])
    for row, target in zip(rows[260:], targets[260:], strict=True):
        fitted = fitted.update([row], target)
    expected = model.fit(rows, targets)
    assert_same_process(fitted, expected, 1e-6)
    assert_allclose(fitted.variance(QUERIES), expected.variance(QUERIES), rtol=0.01)


def test_files_and_pickles_hold_no_padding(tmp_path):
    fitted = MODEL.fit(X[:30], Y[:30]).update(X[30:33], Y[30:33])
    jk.save(tmp_path / "fit.npz", fitted)
    assert (
        max(len(array) for array in np.load(tmp_path / "fit.npz").values() if array.ndim > 1) == 33
    )
    for copy in (jk.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fitted))):
        assert_same_process(copy.update(X[33:35], Y[33:35]), MODEL.fit(X[:35], Y[:35]))
    assert fitted.centers.shape == (33, 3) and fitted.coef.shape == fitted.row_noise.shape == (33,)


def test_an_acquisition_compiles_once_for_updates_and_tuned_fits():
    traces = []

    @jax.jit
    def bound(fit, Z):
        traces.append(1)
        return fit.predict(Z) - fit.variance(Z) ** 0.5 - fit.predict(fit.centers).min()

    for rows in range(5, 17):
        if rows % 5 == 0:
            fitted = jk.tune(jk.GaussianProcess(jk.RBF()), X[:rows], Y[:rows]).fitted
        else:
            fitted = fitted.update(X[rows - 1 : rows], Y[rows - 1 : rows])
        assert_allclose(bound(fitted, QUERIES), bound.__wrapped__(fitted, QUERIES), atol=1e-4)
        traces.pop()
    assert len(traces) == 1


def test_a_fit_that_is_passed_to_a_trace_grows_past_its_padding():
    rows = X.astype(np.float32).astype(float)
    grow = jax.jit(lambda fit: fit.update(rows[126:130], Y[126:130]))
    fitted = grow(MODEL.fit(rows[:126], Y[:126]))
    assert fitted.centers.shape == (130, 3)
    assert_same_process(fitted, MODEL.fit(rows[:130], Y[:130]))
    assert_same_process(fitted.update(rows[130:131], Y[130:131]), MODEL.fit(rows[:131], Y[:131]))


def test_derivatives_in_the_new_rows_and_the_hyperparameters(x64):
    def outlook(fit):
        return fit.predict(QUERIES).sum() + fit.variance(QUERIES).sum()

    def updated(point):
        model = jk.GaussianProcess(jk.RBF(point[0]), point[1])
        return outlook(model.fit(X[:20], Y[:20]).update(point[None, 2:5], point[5:]))

    def refitted(point):
        model = jk.GaussianProcess(jk.RBF(point[0]), point[1])
        return outlook(model.fit(np.r_[X[:20], point[None, 2:5]], np.r_[Y[:20], point[5:]]))

    point = np.array([0.5, 0.1, 0.2, -0.4, 0.7, 1.0])
    expected = [(refitted(point + h) - refitted(point - h)) / 2e-6 for h in 1e-6 * np.eye(6)]
    assert_allclose(jax.jit(jax.grad(updated))(point), expected, rtol=1e-5)


def test_float32_fits_stay_float32_arrays():
    rows, targets = jnp.float32(X[:22]), jnp.float32(Y[:22])
    fitted = MODEL.fit(rows[:20], targets[:20]).update(X[20:22], Y[20:22])
    assert isinstance(fitted.coef, jax.Array) and fitted.coef.dtype == np.float32
    assert_same_process(fitted, MODEL.fit(rows, targets), 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[:2, :2], Y[:2]), "2 features"),
        ((X[:2], Y[:3]), "3 rows"),
        ((X[:2], X[:2]), "3 targets"),
        ((X[:2], [0, np.nan]), "y contains NaN"),
        ((X[:2], Y[:2], [1, -1]), "negative weight"),
        ((X[:2], Y[:2], None, -1.0), "noise must not be negative"),
        ((X[:2], Y[:2], None, np.ones(3)), "noise has shape"),
        ((pd.DataFrame(X[:2], columns=[*"bac"]), Y[:2]), "Column 0"),
    ],
)
def test_bad_rows_are_refused(arguments, message):
    fitted = MODEL.fit(pd.DataFrame(X[:9], columns=[*"abc"]), Y[:9])
    with pytest.raises(ValueError, match=message):
        fitted.update(*arguments)


def test_unknown_noise_and_contradictions_are_refused():
    with pytest.raises(ValueError, match="needs the new rows' noise"):
        jk.GaussianProcess(jk.RBF(), np.full(9, 0.1)).fit(X[:9], Y[:9]).update(X[:1], Y[:1])
    with pytest.raises(jk.SolveError, match="Duplicate rows"):
        jk.GaussianProcess(jk.RBF(), 0.0).fit(X[:9], Y[:9]).update(X[:1], Y[:1] + 1)
