"""`GradientSearchCV` takes what `GridSearchCV` takes, and scores no worse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import kernel_ridge, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SelectKBest
from sklearn.gaussian_process import kernels
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, make_scorer, r2_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler

import jaxkern as jk
from jaxkern.estimators import (
    SVC,
    SVR,
    GaussianProcessRegressor,
    GradientSearchCV,
    KernelPCA,
    KernelRidge,
    OneClassSVM,
)
from jaxkern.selection.search import Search
from tests.oracles import wave

X, Y = wave(120)
RARE = 1 * (X[:, 0] + np.random.default_rng(3).normal(size=120) > 1.3)
K = rbf_kernel(X, gamma=0.3)
RIDGE = KernelRidge(kernel="rbf")
ALPHAS, CS = [1e-3, 0.1, 10], [0.1, 1, 10]
GRID = {"alpha": ALPHAS, "gamma": [0.01, 0.1, 1]}
SEVERAL = ["r2", "neg_max_error"]


def both(estimator, grid, X=X, y=Y, **options):
    kinds = GradientSearchCV, GridSearchCV
    return [kind(estimator, grid, cv=3, **options).fit(X, y) for kind in kinds]


def assert_no_worse(ours, theirs, column="mean_test_score"):
    found, wanted = (np.nanmax(search.cv_results_[column]) for search in (ours, theirs))
    assert found >= wanted - 0.01 * abs(wanted)


def prefers_smooth_fits(model, X, y):
    return model.score(X, y) - model.get_params()["gamma"] + 0.1 * np.log(model.alpha)


@pytest.mark.filterwarnings("ignore:Precision is ill-defined")
@pytest.mark.parametrize("scoring", ["f1", "precision", "accuracy"])
def test_rough_scores_of_a_rare_class(scoring):
    grid = {"C": [0.1, 10, 1000], "gamma": [0.01, 0.1, 1, 10]}
    assert_no_worse(*both(SVC(), grid, y=RARE, scoring=scoring))


@pytest.mark.parametrize("scoring", ["neg_max_error", prefers_smooth_fits])
def test_rough_scores_of_a_regression(scoring):
    ours, theirs = both(RIDGE, GRID, scoring=scoring)
    assert_no_worse(ours, theirs)
    expected = cross_val_score(ours.best_estimator_, X, Y, cv=3, scoring=scoring)
    assert_allclose(ours.best_score_, expected.mean())


@pytest.mark.parametrize("scoring", [None, make_scorer(r2_score), get_scorer("r2")])
def test_a_score_that_descent_tracks_needs_no_further_point(scoring, spy):
    visits = spy(Search, "visit")
    GradientSearchCV(RIDGE, GRID, cv=3, scoring=scoring).fit(*wave(120, noise=0.01))
    assert not visits


def test_widths_move_together():
    search = GradientSearchCV(RIDGE, cv=3, ard=True, scoring="neg_max_error").fit(X, Y)
    last, before = (row["gamma"] for row in search.cv_results_["params"][-2:])
    assert_allclose(last / last[0], before / before[0])


def only_large_alphas(model, X, y):
    if model.alpha < 5:
        raise ArithmeticError("too small")
    return model.score(X, y)


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
@pytest.mark.parametrize("error_score", [np.nan, -7])
def test_a_scorer_that_fails_wherever_descent_goes(error_score):
    with pytest.warns(UserWarning, match="Scoring failed"):
        ours, theirs = both(RIDGE, GRID, scoring=only_large_alphas, error_score=error_score)
    assert_no_worse(ours, theirs)
    assert_array_equal(ours.cv_results_["split0_test_score"][0], error_score)
    with pytest.raises(ArithmeticError):
        ours.set_params(error_score="raise").fit(X, Y)
    with pytest.raises(ValueError, match="ArithmeticError: too small"):
        ours.set_params(error_score=np.nan, param_grid={"alpha": [1, 2]}).fit(X, Y)


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
@pytest.mark.parametrize("cv", [3, None])
@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (RIDGE, {"kernel": ["rfb", "rbf"], "alpha": ALPHAS}),
        (RIDGE, {"alpha": [-1, *ALPHAS]}),
        (KernelRidge(kernel=jk.RBF()), {"kernel__gamma": [-1, 0.1, 1]}),
        (
            make_pipeline(SelectKBest(np.corrcoef), RIDGE),
            {"selectkbest": [SelectKBest(k=-1), None]},
        ),
    ],
)
def test_an_invalid_choice_gets_the_error_score(estimator, grid, cv):
    search = GradientSearchCV(estimator, grid, cv=cv)
    with pytest.warns(FitFailedWarning, match="fits failed out of a total of"):
        table = search.fit(X, Y).cv_results_
    is_failed = np.isnan(table["mean_test_score"])
    assert is_failed.any() and search.best_score_ > 0.5
    assert table["rank_test_score"][is_failed].min() > table["rank_test_score"][~is_failed].max()
    with pytest.raises(ValueError):
        search.set_params(error_score="raise").fit(X, Y)


def test_if_all_fail_the_error_says_why():
    with pytest.raises(ValueError, match=r"(?s)All the \d+ fits failed.*not 'rfb'"):
        GradientSearchCV(KernelRidge(kernel="rfb"), GRID, cv=3).fit(X, Y)


def as_dict(model, X, y):
    return {name: get_scorer(name)(model, X, y) for name in SEVERAL}


def smoothest(table):
    return (table["param_alpha"] / table["param_gamma"]).argmax()


@pytest.mark.parametrize("refit", ["neg_max_error", False, smoothest])
@pytest.mark.parametrize("scoring", [SEVERAL, as_dict])
def test_several_scores(scoring, refit):
    ours, theirs = both(RIDGE, GRID, scoring=scoring, refit=refit, return_train_score=True)
    assert list(ours.cv_results_) == list(theirs.cv_results_) and ours.multimetric_
    assert isinstance(ours.scorer_, dict) == isinstance(theirs.scorer_, dict)
    for name in ("best_index_", "best_score_", "best_estimator_", "predict", "predict_proba"):
        assert hasattr(ours, name) == hasattr(theirs, name)
    for name in [refit] if isinstance(refit, str) else SEVERAL:
        assert_no_worse(ours, theirs, f"mean_test_{name}")
    assert (ours.cv_results_["mean_fit_time"] > 0).all()
    if refit is smoothest:
        assert ours.best_params_ == pytest.approx(theirs.best_params_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": as_dict}, "refit must name"),
        ({"scoring": SEVERAL, "refit": "f1"}, "refit must name"),
        ({"scoring": lambda *_: "good"}, "must return a number"),
        ({"refit": lambda _: 0.5}, "not an integer"),
        ({"refit": lambda _: -1}, "out of range"),
        ({"error_score": "rise"}, "error_score must be"),
        ({"param_distributions": GRID}, "not both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        GradientSearchCV(RIDGE, {"alpha": [1]}, cv=3, **options).fit(X, Y)


def test_distributions_give_ranges_and_choices_and_can_be_saved(tmp_path):
    ranges = {
        "alpha": stats.loguniform(0.5, 2),
        "gamma": stats.expon(),
        "degree": stats.randint(2, 4),
    }
    search = GradientSearchCV(RIDGE, param_distributions=ranges, cv=3, random_state=None).fit(X, Y)
    table = search.cv_results_
    assert set(table["param_degree"]) == {2, 3} and search.at_bounds_ == ["alpha"]
    assert table["param_alpha"].min() == 0.5 and table["param_alpha"].max() <= 2
    jk.save(tmp_path / "search.npz", search)
    loaded = jk.load(tmp_path / "search.npz")
    assert loaded.param_distributions["alpha"].support() == (0.5, 2)
    assert loaded.score(X, Y) == search.score(X, Y)


def mean_score(model, X):
    return -abs(np.mean(model.predict(X) < 0) - 0.2) - 1


PROCESS = GaussianProcessRegressor(kernels.RBF(), optimizer=None)
WRAPPED = {
    "process": (PROCESS, {"alpha": [1e-3, 1.0], "kernel__length_scale": [1]}, X, Y),
    "targets": (MultiOutputRegressor(SVR()), {"estimator__C": CS}, X, np.c_[Y, X[:, 0]]),
    "labels": (OneVsRestClassifier(SVC()), {"estimator__C": CS}, X, np.c_[RARE, Y > 0]),
    "calibrated": (CalibratedClassifierCV(SVC(), cv=2), {"estimator__C": CS}, X, RARE),
    "bagged": (BaggingRegressor(RIDGE, 2, random_state=0), {"estimator__alpha": ALPHAS}, X, Y),
    "features": (
        make_pipeline(KernelPCA(4, kernel="rbf"), LogisticRegression()),
        {"kernelpca__gamma": [0.01, 0.1, 1]},
        X,
        Y > 0,
    ),
    "precomputed": (
        make_pipeline(KernelCenterer(), KernelRidge(kernel="precomputed")),
        {"kernelridge__alpha": ALPHAS},
        K,
        Y,
    ),
    "callable": (make_pipeline(StandardScaler(), SVR(kernel=rbf_kernel)), {"svr__C": CS}, X, Y),
    "outliers": (OneClassSVM(), {"nu": [0.05, 0.1, 0.5]}, X, None),
}


@pytest.mark.parametrize(("estimator", "grid", "X", "y"), WRAPPED.values(), ids=WRAPPED)
def test_where_no_gradient_reaches(estimator, grid, X, y):
    scoring = mean_score if y is None else None
    ours, theirs = both(estimator, grid, X, y, scoring=scoring)
    assert ours.best_score_ >= theirs.best_score_
    expected = cross_val_score(ours.best_estimator_, X, y, cv=3, scoring=scoring)
    assert_allclose(ours.best_score_, expected.mean())
    for name in ("predict_proba", "predict_log_proba", "score_samples", "transform"):
        assert hasattr(ours, name) == hasattr(theirs, name)
        if hasattr(ours, name):
            assert_array_equal(getattr(ours, name)(X), getattr(ours.best_estimator_, name)(X))


def test_a_wrapper_with_no_grid_on_threads_and_in_a_file(tmp_path):
    estimator, targets = MultiOutputRegressor(RIDGE), Y[:, None]
    search = GradientSearchCV(estimator, n_jobs=2, pre_dispatch=2).fit(X, targets)
    assert set(search.best_params_) == {"estimator__alpha", "estimator__gamma"}
    assert search.n_splits_ == 5 and search.best_score_ > cross_val_score(RIDGE, X, Y).mean()
    jk.save(tmp_path / "search.npz", search)
    assert_array_equal(jk.load(tmp_path / "search.npz").predict(X), search.predict(X))


def test_a_matrix_that_is_not_quite_symmetric():
    noisy, grid = (
        K + 1e-3 * np.random.default_rng(0).normal(size=K.shape),
        {"alpha": [0.03, 0.1, 1]},
    )
    ours = GradientSearchCV(KernelRidge(kernel="precomputed"), grid, cv=3).fit(noisy, Y)
    peer = kernel_ridge.KernelRidge(kernel="precomputed", **ours.best_params_)
    assert_allclose(ours.best_score_, cross_val_score(peer, noisy, Y, cv=3).mean())
    assert_no_worse(ours, GridSearchCV(peer, grid, cv=3).fit(noisy, Y))


def test_an_svm_takes_the_symmetric_part():
    skew = 1e-2 * np.random.default_rng(0).normal(size=K.shape)
    fits = (SVR(kernel="precomputed", C=10, tol=1e-8).fit(M, Y) for M in (K, K + skew - skew.T))
    assert_allclose(*(fit.predict(K) for fit in fits), atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "name", "message"),
    [
        (svm.SVC(), "C", "from jaxkern.estimators import SVC"),
        (MultiOutputRegressor(make_pipeline(svm.SVR())), "estimator__svr__C", "import SVR"),
        (kernel_ridge.KernelRidge(), "alpha", "import KernelRidge"),
        (RIDGE, "gama", "Did you mean 'gamma'"),
        (make_pipeline(StandardScaler(), SVC()), "c", "Did you mean 'svc__C'"),
        (make_pipeline(StandardScaler(), SVC()), "svm__gamma", "Did you mean 'svc__gamma'"),
        (make_pipeline(StandardScaler(), SVC()), "svc_C", "Did you mean 'svc__C'"),
    ],
)
def test_errors_say_what_to_change(estimator, name, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GradientSearchCV(estimator, {name: CS}).fit(X, RARE)


def test_an_unused_parameter_beside_others_only_warns():
    with pytest.warns(UserWarning, match="does not use"):
        GradientSearchCV(RIDGE, GRID | {"coef0": [0, 1]}).fit(X, Y)


def test_on_a_noisy_score_the_grids_own_choice_stands():
    grid = {"C": CS, "gamma": [0.01, 0.1, 1]}
    ours, theirs = both(SVC(), grid, y=RARE, scoring="f1")
    assert ours.best_params_ == pytest.approx(theirs.best_params_)
    assert len(ours.history_) > len(ours.cv_results_["params"])


def test_a_clear_lead_between_the_grids_points_is_taken():
    ours, theirs = both(RIDGE, {"alpha": [1e-9, 1e3, 1e4], "gamma": [1e-5, 1e2, 1e3]})
    assert ours.best_score_ > theirs.best_score_ + 0.1
