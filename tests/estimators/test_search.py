import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxkern as jk
from jaxkern.estimators import GradientSearchCV, KernelRidge
from tests.kernels.zoo import NETWORK
from tests.oracles import wave

X, y = wave(120)
RIDGE = KernelRidge(kernel="rbf")
SCALED = make_pipeline(StandardScaler(), RIDGE)
LOGGED = TransformedTargetRegressor(SCALED, func=np.log, inverse_func=np.exp)


def inspects_the_fit(estimator, X, y):
    return -np.abs(estimator.predict(X[::2]) - y[::2]).max() - 1e-6 * estimator.dual_coef_.std()


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (RIDGE, {"cv": 4}),
        (RIDGE, {"cv": TimeSeriesSplit(3), "scoring": "neg_mean_absolute_error"}),
        (RIDGE, {"cv": 4, "scoring": inspects_the_fit}),
        (SCALED, {"cv": 4, "ard": True, "scoring": "neg_root_mean_squared_error"}),
        (LOGGED, {"cv": 4}),
        (
            make_pipeline(
                StandardScaler(), TransformedTargetRegressor(RIDGE, transformer=StandardScaler())
            ),
            {"cv": 4},
        ),
    ],
)
def test_best_score_equals_cross_validation(estimator, options):
    search = GradientSearchCV(estimator, **options).fit(X, np.exp(y))
    options.pop("ard", None)
    expected = cross_val_score(search.best_estimator_, X, np.exp(y), **options)
    assert_allclose(search.best_score_, expected.mean(), 1e-8)
    table = pd.DataFrame(search.cv_results_)
    assert_allclose(table.split0_test_score[search.best_index_], expected[0], 1e-8)
    assert table.rank_test_score[search.best_index_] == 1


def test_beats_the_grid_within_its_ranges():
    grid = {"kernelridge__alpha": np.logspace(-4, 1, 4), "kernelridge__gamma": [0.01, 0.1, 1]}
    ours, theirs = (kind(SCALED, grid, cv=4).fit(X, y) for kind in (GradientSearchCV, GridSearchCV))
    assert ours.best_score_ > theirs.best_score_
    assert ours.best_params_.keys() == grid.keys()
    for name, values in grid.items():
        assert all(min(values) <= row[name] <= max(values) for row in ours.cv_results_["params"])
    assert ours.score(X, y) == r2_score(y, ours.predict(X))


def test_default_is_pooled_leave_one_out():
    search = GradientSearchCV(RIDGE).fit(X, y)
    model = jk.Ridge(jk.RBF(search.best_params_["gamma"]), search.best_params_["alpha"])
    assert_allclose(search.best_score_, r2_score(y, jk.loo_predict(model, X, y)))


@pytest.mark.parametrize("estimator", [RIDGE, SCALED])
def test_default_folds_hold_copies_out_together(estimator):
    X, y = wave(120, noise=0.7)
    assert GradientSearchCV(estimator).fit(np.tile(X, (2, 1)), np.tile(y, 2)).best_score_ < 0.7


def test_discrete_keys_and_lists_of_grids():
    pipeline = make_pipeline(PCA(), KernelRidge())
    grids = [
        {"kernelridge__kernel": ["linear", "rbf"], "pca__n_components": [1, 3]},
        {"kernelridge__kernel": ["poly"], "kernelridge__degree": [2], "kernelridge__alpha": [0.5]},
    ]
    search = GradientSearchCV(pipeline, grids, cv=4).fit(X, y)
    assert search.best_params_["kernelridge__kernel"] == "rbf"
    assert search.best_params_["pca__n_components"] == 3
    assert search.cv_results_["params"][-1] == {name: one for name, [one] in grids[1].items()}


def test_unnamed_parameters_stay():
    search = GradientSearchCV(KernelRidge(kernel=jk.RBF(0.4)), {"alpha": [1e-3, 1]}).fit(X, y)
    assert list(search.best_params_) == ["alpha"]
    assert search.best_estimator_.kernel.gamma == 0.4


def test_precomputed():
    K = jk.RBF(0.4)(X)
    search = GradientSearchCV(KernelRidge(kernel="precomputed"), cv=4).fit(K, y)
    assert_allclose(search.best_score_, cross_val_score(search.best_estimator_, K, y, cv=4).mean())


@pytest.mark.parametrize(("estimator", "name"), [(RIDGE, ""), (SCALED, "kernelridge__")])
def test_groups_weights_and_several_scorers(estimator, name):
    params = {"groups": np.arange(120) // 10, f"{name}sample_weight": np.linspace(0, 3, 120)}
    options = {"cv": GroupKFold(4), "scoring": ["r2", "neg_mean_absolute_error"], "refit": "r2"}
    ours = GradientSearchCV(estimator, return_train_score=True, **options).fit(X, y, **params)
    best = {key: [value] for key, value in ours.best_params_.items()}
    theirs = GridSearchCV(estimator, best, return_train_score=True, **options).fit(X, y, **params)
    for key in ("mean_test_r2", "mean_test_neg_mean_absolute_error", "mean_train_r2"):
        assert_allclose(ours.cv_results_[key][ours.best_index_], theirs.cv_results_[key][0])


def test_groups_without_cv_do_not_leak():
    copies = np.repeat(X[:30], 4, axis=0) + 1e-3 * X
    labels = np.repeat(np.random.default_rng(0).normal(size=30), 4)
    assert GradientSearchCV(RIDGE).fit(copies, labels, groups=np.arange(120) // 4).best_score_ < 0.3


def test_supervised_step_does_not_leak():
    rng = np.random.default_rng(0)
    pipeline = make_pipeline(SelectKBest(f_regression, k=20), RIDGE)
    search = GradientSearchCV(pipeline).fit(rng.normal(size=(100, 3000)), rng.normal(size=100))
    assert search.best_score_ < 0.1


@pytest.mark.parametrize("grid", [None, {"kernelridge__alpha": [0.01, 1]}])
def test_frame_with_a_rare_category(grid):
    frame = pd.DataFrame(X).rename(columns=str).assign(kind=["rare"] + ["a", "b"] * 59 + ["a"])
    encoder = (OneHotEncoder(handle_unknown="ignore"), ["kind"])
    pipeline = make_pipeline(make_column_transformer(encoder, remainder="passthrough"), RIDGE)
    search = GradientSearchCV(pipeline, grid, cv=4).fit(frame, pd.Series(y))
    expected = cross_val_score(search.best_estimator_, frame, y, cv=4).mean()
    assert_allclose(search.best_score_, expected)


@pytest.mark.parametrize(
    ("estimator", "grid", "message"),
    [
        (LinearRegression(), None, "needs a kernel estimator"),
        (RIDGE, {"width": [1, 2]}, "Invalid parameter 'width'"),
        (KernelRidge(), {"gamma": [1, 2]}, "does not use"),
    ],
)
def test_what_cannot_be_searched_raises(estimator, grid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GradientSearchCV(estimator, grid).fit(X, y)


def test_copies_are_found_for_a_stored_kernel():
    X, y = wave(120, noise=0.7)
    search = GradientSearchCV(KernelRidge(kernel="laplacian"))
    assert search.fit(np.tile(X, (2, 1)), np.tile(y, 2)).best_score_ < 0.7


def test_steps_in_the_grid_are_not_changed():
    step = KernelRidge(kernel="rbf")
    GradientSearchCV(SCALED, {"kernelridge": [step]}, cv=4).fit(X, y)
    assert (step.alpha, step.gamma) == (1, None)


def test_train_scores_and_a_scorer_without_weights():
    search = GradientSearchCV(RIDGE, scoring=lambda e, X, y: e.score(X, y), return_train_score=True)
    with pytest.warns(UserWarning, match="unweighted"):
        search.fit(X, y, sample_weight=np.linspace(1, 2, 120))
    found = search.cv_results_["mean_train_score"][search.best_index_]
    assert_allclose(found, search.best_estimator_.score(X, y))


def test_network_inside_a_kernel():
    X, y = wave(60, 5)
    estimator = KernelRidge(kernel=jk.Warped(jk.RBF(), NETWORK))
    with pytest.warns(UserWarning, match="max_steps"):
        search = GradientSearchCV(estimator, max_steps=10).fit(X, y)
    assert search.score(X, y) > estimator.fit(X, y).score(X, y)
