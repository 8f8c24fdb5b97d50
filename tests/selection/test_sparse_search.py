"""Searches on `Nystrom`'s centres, and files of what they find."""

import numpy as np
import pytest

import jaxkern as jk
from tests.models.test_process_means import Trend
from tests.models.test_sparse_process import covered
from tests.oracles import wave

pytestmark = pytest.mark.usefixtures("unoptimised")

X, y = wave(2150, d=1)
TRAIN, TEST = (X[:150], y[:150]), (X[150:], y[150:])


def test_a_tuned_process_keeps_the_centres_that_it_was_tuned_on():
    model = jk.GaussianProcess(jk.RBF(), solver=jk.Nystrom(12))
    result = jk.tune(model, X[:500], y[:500], max_rows=200)
    np.testing.assert_array_equal(result.model.solver.centers, model.fit(X[:500], y[:500]).centers)
    np.testing.assert_array_equal(result.model.solver.centers, result.fitted.centers)


@pytest.mark.parametrize("kind", [jk.GaussianProcess, jk.Ridge])
def test_tuned_centres_beat_drawn_ones(kind):
    rows = 1e4 + 1e3 * TRAIN[0], TRAIN[1]
    drawn, tuned, fixed = (
        jk.tune(kind(jk.RBF(), solver=jk.Nystrom(5, tune_centers=moves)), *rows, **options)
        for moves, options in [(False, {}), (True, {}), (True, {"fixed": ["centers"]})]
    )
    assert tuned.loss < drawn.loss
    assert abs(tuned.fitted.centers - drawn.fitted.centers).max() > 10
    np.testing.assert_array_equal(fixed.fitted.centers, drawn.fitted.centers)


def test_a_held_out_search_calibrates_the_intervals():
    model = jk.GaussianProcess(jk.RBF(), solver=jk.Nystrom(12))
    assert 0.92 < covered(jk.tune(model, *TRAIN, objective=jk.loo_loss).fitted, *TEST) < 0.98


@pytest.mark.parametrize("solver", [None, jk.Nystrom(centers=X[:5], tune_centers=True)])
def test_a_process_with_a_mean_function_saves_and_loads(solver, tmp_path):
    model = jk.GaussianProcess(jk.RBF(), 0.1, mean=Trend(np.ones(1), np.ones(())), solver=solver)
    jk.save(tmp_path / "fit.npz", (model, fitted := model.fit(*TRAIN)))
    loaded_model, loaded = jk.load(tmp_path / "fit.npz", like=model)
    assert jk.marginal_loss(loaded_model, *TRAIN) == jk.marginal_loss(model, *TRAIN)
    np.testing.assert_array_equal(loaded.predict(X[:9]), fitted.predict(X[:9]))
    np.testing.assert_allclose(loaded.variance(X[:9]), fitted.variance(X[:9]))
    np.testing.assert_allclose(*(one.update(*TEST).predict(X[:9]) for one in (loaded, fitted)))
