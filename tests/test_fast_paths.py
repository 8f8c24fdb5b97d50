"""Each fast path runs where it should, is accepted and not redone, and gives the right answer."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition, svm

import jaxkern as jk
from jaxkern.kernels import programs as kernel_programs
from jaxkern.kernels.distances import squared_distances
from jaxkern.linalg import iterative, preconditioner, programs, subspace
from jaxkern.linalg.panels import Panels
from jaxkern.models import posterior, smoother
from jaxkern.models.svm import base as support_vector
from jaxkern.models.svm import fits as svm_fits
from jaxkern.selection.validation import Validation
from tests.oracles import blobs, rbf, ridge_predict, wave


@pytest.mark.parametrize(("far", "takes_differences"), [(0, False), (1e3, True)])
def test_distances_take_differences_only_out_of_reach(far, takes_differences, x64):
    """Only differences can tell rows this close apart."""
    X = wave(20, 5)[0]
    X[0, 0] += far
    found = np.diag(squared_distances(X + 1e-10, X, 1.0))[1:]
    assert_allclose(found, 5e-20 * takes_differences, 1e-4)


@pytest.mark.parametrize(("alpha", "dtypes"), [(0.1, [np.float32]), (1e-4, [np.float64])])
def test_ridge_factorises_once_and_in_float32_if_it_can(alpha, dtypes, spy):
    calls, (X, y) = spy(jk.Cholesky, "factorise"), wave(1700)
    fitted = jk.Ridge(jk.RBF(0.5), alpha).fit(X, y)
    assert [call.dtype for call in calls] == dtypes
    assert fitted.info.ok


@pytest.mark.parametrize(("columns", "is_stored"), [(3, False), (400, True)])
def test_ridge_stores_the_matrix_of_wide_data(columns, is_stored, spy, monkeypatch):
    monkeypatch.setattr("jaxkern.linalg.regularised._SLIGHT_BYTES", 0)
    reads, (X, y) = spy(Panels, "times"), wave(100, columns)
    found = jk.Ridge(jk.RBF(0.002), 0.1).fit(X, y).predict(X[:9])
    assert_allclose(found, ridge_predict(X, y, np.ones(100), X[:9], 0.002, 0.1, False))
    assert bool(reads) == is_stored


@pytest.mark.parametrize(("rows", "targets", "shape"), [(300, 3, None), (9000, 1, (1024, 2048))])
def test_products_take_the_tile_or_long_blocks(rows, targets, shape, spy, x64):
    calls, X, Z = spy(programs, "_product"), wave(rows)[0], wave(4000)[0] + 0.1
    V = np.random.default_rng(0).normal(size=(4000, targets))
    found = programs.kernel_product(jk.RBF(0.5), X, Z, V)
    assert_allclose(found[::50], rbf(X[::50], Z, 0.5) @ V, atol=1e-10)
    assert {(len(call.X), len(call.Z)) for call in calls} == {shape} - {None}


def test_linear_ridge_builds_no_matrix(spy):
    calls = spy(jk.Cholesky, "run")
    assert jk.Ridge(jk.Linear()).fit(*wave(60)).slopes.shape == (3,)
    assert not calls


@pytest.mark.parametrize(("folds", "inverts"), [(4, False), (12, True)])
def test_many_folds_come_from_one_inverse(folds, inverts, spy):
    calls = spy(smoother, "from_one_inverse")
    jk.cv_loss(jk.Ridge(jk.RBF()), *wave(36, 4), folds)
    assert bool(calls) == inverts


@pytest.mark.parametrize(("tol", "sketches"), [(1e-3, [True, False, False]), (1e-5, [False] * 3)])
def test_a_search_sketches_its_largest_stage(tol, sketches, spy):
    calls = spy(Validation, "evaluate")
    jk.tune(jk.Ridge(jk.RBF()), *wave(1200), tol=tol)
    by_size = {len(call.self.data.X): call.self.data.sketch for call in calls}
    assert [by_size[size] for size in sorted(by_size, reverse=True)] == sketches


@pytest.mark.parametrize(("apart", "keeps_them"), [(0, True), (300, False)])
def test_cg_keeps_its_float32_steps_if_they_are_sound(apart, keeps_them, spy, monkeypatch):
    monkeypatch.setattr(iterative, "_MANY_ROWS", 0)
    steps, crosses, (X, y) = spy(iterative, "_step"), spy(preconditioner, "_cross"), wave(120)
    X += apart * (-1) ** np.arange(120)[:, None]
    found = jk.Ridge(jk.RBF(0.4), 0.1, solver=jk.CG()).fit(X, y).predict(X[:9])
    assert_allclose(found, ridge_predict(X, y, np.ones(120), X[:9], 0.4, 0.1, False), atol=1e-6)
    in_float32 = [step.matrix.left.dtype == np.float32 for step in steps]
    assert in_float32[0] and all(in_float32) == keeps_them
    assert len(crosses) == 1 and all(step.cross is not None for step in steps)


def on_centres(X, y, centres, gamma, alpha):
    """The coefficients of the best expansion on the centres, by least squares."""
    penalty = np.sqrt(alpha) * np.linalg.cholesky(rbf(centres, centres, gamma)).T
    design = np.r_[rbf(X, centres, gamma), penalty]
    return np.linalg.lstsq(design, np.r_[y, np.zeros(len(centres))])[0]


@pytest.mark.parametrize(
    ("rows", "centres", "sums"),
    [
        (32_768, 60, [(8192, True)]),  # A sample's.
        (5000, 520, [(5000, True)]),  # Those of the raw kernel values, in strips.
        (1000, 520, [(1000, False)]),  # Those of the whitened features, in strips.
    ],
)
def test_nystrom_takes_one_set_of_sums(rows, centres, sums, spy, monkeypatch):
    monkeypatch.setattr(subspace, "_EXTRA_PASSES", 0)
    calls, (X, y) = spy(subspace, "moments"), wave(rows, 6)
    fitted = jk.Ridge(jk.RBF(0.5), 0.1, solver=jk.Nystrom(centres)).fit(X, y)
    assert [(len(call.X), call.quick) for call in calls] == sums
    assert_allclose(fitted.coef, on_centres(X, y, fitted.centers, 0.5, 0.1), atol=1e-4)


@pytest.mark.parametrize(("rows", "iterates"), [(30, False), (700, True)])
def test_pca_iterates_on_many_rows(rows, iterates):
    X = wave(rows)[0]
    fitted = jk.PCA(jk.RBF(0.5), 6).fit(X)
    assert (fitted.info.steps > 1) == iterates and fitted.info.steps < 50
    expected = decomposition.KernelPCA(6, kernel="rbf", gamma=0.5).fit(X).eigenvalues_
    assert_allclose(fitted.eigenvalues, expected)


@pytest.mark.parametrize(("cache_size", "matrices"), [(200, 1), (0.2, 2), (0.01, 0)])
def test_svm_folds_store_what_fits_in_the_cache(cache_size, matrices, spy):
    calls, model = (
        spy(support_vector, "precomputed"),
        jk.SVMClassifier(jk.RBF(5e-5), cache_size=cache_size),
    )
    jk.cv_loss(model, *blobs(240, 3, d=300, spread=8), 2)
    assert len(calls) == matrices


def test_many_classes_are_predicted_one_at_a_time(spy, monkeypatch):
    monkeypatch.setattr(svm_fits, "_MANY_CLASSES", 12)
    calls, (X, labels) = spy(svm_fits, "kernel_sum"), blobs(450, 13, spread=0.3)
    fitted = jk.SVMClassifier(jk.RBF(0.5), tol=1e-8).fit(X[:130], labels[:130])
    peer = svm.SVC(gamma=0.5, tol=1e-8, decision_function_shape="ovo").fit(X[:130], labels[:130])
    assert_allclose(fitted.decision_function(X), peer.decision_function(X), atol=1e-5)
    assert [call.coef.shape[1] for call in calls] == [12] * 13


def test_a_search_starts_each_svm_from_an_earlier_one(spy):
    calls = spy(support_vector, "solve_on_host")
    jk.tune(jk.SVMClassifier(jk.RBF()), *blobs(150, 3))
    is_warm = [call.duals.start.any() for call in calls]
    assert not is_warm[0] and all(is_warm[1:-1])


@pytest.mark.parametrize("method", ["predict", "variance"])
def test_queries_take_flat_memory(method, x64):
    """The device's share is measured in a trace, and a direct call sends it bounded chunks."""
    answer = jax.jit(getattr(jk.GaussianProcess(jk.RBF()).fit(*wave(500)), method))
    few, many = (
        answer.lower(jax.ShapeDtypeStruct((rows, 3), float)).compile().memory_analysis()
        for rows in (20_000, 220_000)
    )
    assert many.temp_size_in_bytes - few.temp_size_in_bytes < 200_000 * 8 * 20


def test_direct_queries_go_in_bounded_chunks(spy):
    fitted, calls = jk.GaussianProcess(jk.RBF()).fit(*wave(40)), spy(posterior, "_variance")
    assert len(fitted.variance(wave(50_000)[0])) == 50_000
    assert max(len(call.X) for call in calls) <= 8192


@pytest.mark.parametrize(("far", "is_prepared"), [(0, True), (1e4, False)])
@pytest.mark.parametrize("kernel", [jk.RBF(0.3), 2 * jk.Matern(gamma=[0.1] * 5) + jk.Linear()])
def test_tiles_take_prepared_rows_only_within_reach(kernel, far, is_prepared, spy, x64):
    calls, X = spy(kernel_programs, "tile"), wave(40, 5)[0] + 1e3
    X[0, 0] += far
    by_pairs = jax.vmap(lambda x: jax.vmap(lambda z: kernel.pair(x, z))(X))(X)
    assert_allclose(kernel(X), by_pairs, 1e-11, 1e-13)
    assert [call.left.shape[1] > 5 for call in calls] == [is_prepared]
