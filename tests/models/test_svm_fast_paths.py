"""Each fast path of the dual solver runs, and its programs do not follow the data's size."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern.qp import batch, epochs, host
from tests.oracles import all_duals, blobs, rbf, violation, wave

MODEL = jk.SVMClassifier(jk.RBF(0.5), 10)


@pytest.mark.parametrize("rows", [200, 1600])
@pytest.mark.parametrize(("far", "needs_exact_rounds"), [(0, False), (1e6, True)])
def test_rounds_stay_in_float32_on_tidy_data(rows, far, needs_exact_rounds, spy):
    calls, (X, labels) = spy(host.HostMatrix, "_solve"), blobs(rows)
    X[0, 0] += far
    assert MODEL.fit(X, labels).info.ok
    assert any(call.programs.dtype == np.float64 for call in calls) == needs_exact_rounds


@pytest.mark.parametrize("rows", [200, 1600])
def test_large_variables_get_exact_rounds(rows, spy):
    calls, (X, labels) = spy(host.HostMatrix, "_solve"), blobs(rows)
    fitted = jk.SVMClassifier(jk.RBF(1e-3), 1e5).fit(X, labels)
    assert calls[-1].programs.dtype == np.float64
    a, signs = all_duals(fitted.support, fitted.dual_coef, rows), 2 * labels - 1
    assert violation(rbf(X, X, 1e-3), a, signs, 1e5 * (labels - 1), 1e5 * labels) <= 1e-3


@pytest.mark.parametrize(("far", "is_factored"), [(0, True), (1e3, False)])
def test_checks_combine_factors_unless_rows_lie_far_out(far, is_factored, spy):
    calls, (X, labels) = spy(host, "_program"), blobs(200)
    X[0, 0] += far
    MODEL.fit(X, labels)
    assert all(call.is_factored for call in calls) == is_factored


def test_small_pairs_get_narrow_buffers(spy):
    calls, (X, labels) = spy(batch, "advance"), blobs(600)
    MODEL.fit(X, np.where(np.arange(600) < 30, 1 + labels, 0))
    widths = sorted({call.duals.rows.shape[1] for call in calls})
    assert widths[0] == 30 and 570 < widths[1] <= widths[-1] < 600


@pytest.mark.parametrize(("classes", "working_sets"), [(4, {1024}), (14, {256, 1024})])
def test_only_many_small_pairs_get_programs_of_their_own(classes, working_sets, spy):
    calls, X = spy(batch, "advance"), blobs(3300)[0]
    MODEL.fit(X, np.where(np.arange(3300) < 100, np.arange(3300) % classes, 0))
    assert {call.matrix.working_set for call in calls} == working_sets


def test_one_block_needs_one_run_and_one_check(spy):
    MODEL.fit(*blobs(200))
    runs, products = spy(host.HostMatrix, "_solve"), spy(host.HostMatrix, "_multiply")
    MODEL.fit(*blobs(200))
    assert len(runs) == len(products) == 1


def test_pairs_share_their_calls(spy):
    calls = spy(host.HostMatrix, "_solve")
    MODEL.fit(*blobs(600, 10))
    assert max(len(call.rows) for call in calls) == 23 and len(calls) < 10


def test_rounds_and_checks_skip_rows_that_cannot_move(spy):
    rounds, products = spy(epochs, "drive"), spy(host.HostMatrix, "times")
    MODEL.fit(*blobs(3000))
    assert rounds[0].iteration.duals.size == 3000 and rounds[-1].iteration.duals.size < 1500
    assert products[-1].is_exact.all() and 0 < products[-1].rows.size < 2000


@pytest.mark.parametrize("kernel", [jk.RBF(0.5), jk.Periodic(3.0, 9.0)])
def test_programs_serve_any_size_and_number_of_duals(kernel, compilations):
    jk.SVMClassifier(kernel).fit(*blobs(1500))
    assert 0 < len(compilations) <= 5
    compilations.clear()
    for rows in np.geomspace(150, 3000, 8).astype(int):
        jk.SVMClassifier(kernel, 2).fit(*blobs(rows))
        jk.SVMClassifier(kernel).fit(*blobs(rows, 3))
        jk.SVMRegressor(kernel).fit(*wave(rows))
    assert not compilations


def test_programs_that_are_compiled_ahead_are_those_that_run(compilations, spy):
    host._uses.cache_clear()
    calls = spy(host.HostMatrix, "_compile")
    for rows in (1600, 1700):
        MODEL.fit(*blobs(rows))
    assert len(calls) == 1 and len(compilations) == 4


def test_a_second_call_gives_the_same_bits():
    first, second = (MODEL.fit(*blobs(2000, 6)) for _ in range(2))
    assert_array_equal(first.coef, second.coef)
    assert_array_equal(first.intercept, second.intercept)


@pytest.mark.parametrize("rows", [150, 900])
def test_under_a_mesh_one_program_resumes_until_done(rows, spy, monkeypatch):
    (X, labels), model = blobs(rows, 3), jk.SVMClassifier(jk.RBF(0.5), tol=1e-8)
    expected = model.fit(X, labels).dual_objective
    monkeypatch.setattr(batch, "_WORK_PER_CALL", 1.0)
    calls = spy(batch, "_advance_compiled")
    with jax.set_mesh(jax.make_mesh((1,), ("devices",))):
        assert_allclose(model.fit(X, labels).dual_objective, expected)
    assert len(calls) > 3


@pytest.mark.parametrize("rows", [150, 1800])
def test_the_host_resumes_until_done(rows, spy, monkeypatch):
    (X, labels), model = blobs(rows, 3), jk.SVMClassifier(jk.RBF(0.5), tol=1e-8)
    expected = model.fit(X, labels).dual_objective
    monkeypatch.setattr(batch, "_WORK_PER_CALL", 1.0)
    calls = spy(batch, "advance")
    assert_allclose(model.fit(X, labels).dual_objective, expected)
    assert len(calls) > 3
