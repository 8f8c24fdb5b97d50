"""A search's scores are held-out ones, whatever the scorer, the pipeline and the routing."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.metrics import get_scorer, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxkern as jk
from jaxkern.estimators import GradientSearchCV, KernelPCA, KernelRidge, KernelRidgeCV
from tests.oracles import wave

X, Y = wave(120)
NOISE = np.random.default_rng(1).normal(size=120)
WEIGHT, OTHER_WEIGHT = np.random.default_rng(2).uniform(0.1, 3, (2, 120))
GROUPS = np.arange(120) // 4


def ridge():
    return KernelRidge(kernel="rbf")


@pytest.mark.parametrize("rows", [X[:, 0] > 0, np.arange(120)[::-1], np.arange(200) % 70])
@pytest.mark.parametrize("hold", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_scorer_on_other_rows_gets_leave_one_out_predictions(rows, hold):
    def scorer(model, held, y):
        return r2_score(y[rows], model.predict(hold(X[rows])))

    search = GradientSearchCV(ridge(), scoring=scorer).fit(hold(X), Y)
    model = jk.Ridge(jk.RBF(search.best_params_["gamma"]), search.best_params_["alpha"])
    assert_allclose(search.best_score_, r2_score(Y[rows], jk.loo_predict(model, X, Y)[rows]))


def nudged(model, X, y):
    return r2_score(y, model.predict(X + 1e-6))


def by_hand(model, X, y):
    return r2_score(y, jk.RBF(9.0)(X, model.X_fit_) @ model.dual_coef_)


def reversed_rows(model, X, y):
    return r2_score(y[::-1], model.predict(X[::-1]))


@pytest.mark.parametrize(
    ("scorer", "X"), [(nudged, X), (by_hand, X), (reversed_rows, np.tile(X[:60], (2, 1)))]
)
def test_scorer_that_needs_a_real_fit_gets_folds(scorer, X):
    search = GradientSearchCV(ridge(), {"alpha": [1e-3, 1], "gamma": [9]}, scoring=scorer)
    assert search.fit(X, NOISE).best_score_ < 0.1 and search.n_splits_ == 5


FRAME = pd.DataFrame(np.tile(X, (2, 1))).rename(columns=str).assign(kind=["a", None] * 120)
NUMBERS = ["0", "1", "2"]


@pytest.mark.parametrize(
    ("step", "twice"),
    [
        (KernelPCA(8, kernel="rbf"), np.tile(X, (2, 1))),
        (PCA(), np.tile(X, (2, 1)).tolist()),
        (TruncatedSVD(3), sparse.csr_array(np.tile(X, (2, 1)))),
        (make_column_transformer((PCA(), NUMBERS), (OneHotEncoder(), ["kind"])), FRAME),
        (make_column_transformer((KernelPCA(3), NUMBERS)), FRAME.assign(id=range(240))),
    ],
)
def test_copies_stay_together_behind_a_transformer(step, twice):
    search = GradientSearchCV(make_pipeline(step, ridge())).fit(twice, np.tile(NOISE, 2))
    assert search.best_score_ < 0.1


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def asking(fit, score):
    return ridge().set_fit_request(sample_weight=fit).set_score_request(sample_weight=score)


def scaled(model, weighted):
    return make_pipeline(StandardScaler().set_fit_request(sample_weight=weighted), model)


BOTH = {"fitting": WEIGHT, "scoring": OTHER_WEIGHT}
ROUTES = {
    "only the score": lambda: (asking(False, True), {}, {"sample_weight": WEIGHT}),
    "only the fit": lambda: (asking(True, False), {}, {"sample_weight": WEIGHT}),
    "aliases": lambda: (asking("fitting", "scoring"), {}, BOTH),
    "pipeline": lambda: (
        scaled(asking("fitting", True), True),
        {},
        {"fitting": WEIGHT, "sample_weight": OTHER_WEIGHT},
    ),
    "only a step": lambda: (
        scaled(asking(False, False), True),
        {"scoring": get_scorer("r2").set_score_request(sample_weight=False)},
        {"sample_weight": WEIGHT},
    ),
    "targets": lambda: (
        TransformedTargetRegressor(asking(True, False), func=np.arcsinh, inverse_func=np.sinh),
        {"scoring": get_scorer("r2").set_score_request(sample_weight="scoring")},
        {"sample_weight": WEIGHT, "scoring": OTHER_WEIGHT},
    ),
    "groups": lambda: (ridge(), {"cv": GroupKFold(4)}, {"groups": GROUPS}),
    "several scorers": lambda: (
        asking("fitting", False),
        {
            "scoring": {
                name: get_scorer("r2").set_score_request(sample_weight=name) for name in BOTH
            },
            "refit": "scoring",
        },
        BOTH,
    ),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_routing_equals_the_grid_searchs(route, routing):
    estimator, options, params = route()
    options = {"cv": KFold(4)} | options
    ours = GradientSearchCV(estimator, **options).fit(X, Y, **params)
    best = {name: [value] for name, value in ours.best_params_.items()}
    theirs = GridSearchCV(estimator, best, **options).fit(X, Y, **params)
    assert_allclose(ours.best_score_, theirs.best_score_)
    assert_allclose(ours.predict(X), theirs.predict(X))
    wanted = {name: params[name] for name in ours.get_metadata_routing().consumes("score", params)}
    if "refit" in options:  # There, scikit-learn's own `score` fails on aliases.
        assert ours.score(X, Y, **wanted) == r2_score(
            Y, ours.predict(X), sample_weight=OTHER_WEIGHT
        )
    else:
        assert_allclose(ours.score(X, Y, **wanted), theirs.score(X, Y, **wanted))


def test_descent_follows_the_weights_of_the_score(routing):
    search = GradientSearchCV(asking(False, True)).fit(X, Y, sample_weight=WEIGHT)
    assert_allclose(search.best_score_, 1 - min(row["loss"] for row in search.history_))


def test_metadata_that_nothing_asks_for_is_refused(routing):
    with pytest.raises(TypeError, match="unexpected"):
        GradientSearchCV(ridge(), cv=KFold(4)).fit(X, Y, groups=GROUPS)


@pytest.mark.parametrize("search", [GradientSearchCV(ridge()), KernelRidgeCV()])
def test_groups_reach_a_nested_search(search, routing):
    pairs = np.arange(120) // 2  # With fewer groups, luck alone can score as a leak does.
    near_copies = X[pairs] + 1e-3 * X
    options = {"cv": GroupKFold(2), "params": {"groups": pairs}, "return_estimator": True}
    inner = cross_validate(search, near_copies, NOISE[pairs], **options)["estimator"]
    assert max(fitted.best_score_ for fitted in inner) < 0.6
