import functools
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import recall_score
from sklearn.model_selection import TunedThresholdClassifierCV

from jaxkern import estimators
from jaxkern.estimators import SVC, SVR
from tests.oracles import blobs, rbf, wave

X, LABELS = blobs(120, 4)
QUERIES = blobs(50, 4, seed=1)[0]
NAMES = np.array(["d", "b", "a", "c"])


def assert_same(name, X, y, queries, **params):
    ours, theirs = (getattr(m, name)(tol=1e-8, **params).fit(X, y) for m in (estimators, svm))
    ours = pickle.loads(pickle.dumps(ours))
    assert_array_equal(ours.support_, theirs.support_)
    assert_array_equal(ours.n_support_, theirs.n_support_)
    assert np.shape(ours.n_iter_) == np.shape(theirs.n_iter_)
    for attribute in ("dual_coef_", "intercept_", "support_vectors_", "coef_", "offset_"):
        assert hasattr(ours, attribute) == hasattr(theirs, attribute)
        if hasattr(theirs, attribute):
            pair = (getattr(fitted, attribute) for fitted in (ours, theirs))
            assert_allclose(*(a.toarray() if sparse.issparse(a) else a for a in pair), atol=2e-3)
    for method in ("decision_function", "score_samples", "predict"):
        if hasattr(theirs, method):
            pair = (getattr(fitted, method)(queries) for fitted in (ours, theirs))
            if method == "predict" and name != "SVR":
                assert_array_equal(*pair)
            else:
                assert_allclose(*pair, atol=1e-4)


@pytest.mark.parametrize("y", [NAMES[LABELS], LABELS > 1])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"gamma": "auto", "class_weight": "balanced", "break_ties": True},
        {"kernel": "linear", "decision_function_shape": "ovo"},
        {"kernel": "poly", "degree": 2, "coef0": 1},
        {"kernel": functools.partial(rbf, gamma=0.3)},
    ],
)
def test_classifier_equals_libsvm(params, y):
    assert_same("SVC", X, y, QUERIES, **params)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_regressor_and_one_class_equal_libsvm(kernel):
    assert_same("SVR", *wave(120), QUERIES, kernel=kernel, C=3)
    assert_same("OneClassSVM", X + 3, None, QUERIES + 3, kernel=kernel, nu=0.21)


def test_precomputed():
    assert_same("SVC", rbf(X, X, 0.3), LABELS, rbf(QUERIES, X, 0.3), kernel="precomputed")


@pytest.mark.parametrize("cache_size", [200, 0.01])
def test_wide_data(cache_size):
    X, labels = blobs(150, 3, d=400, spread=8)
    assert_same("SVC", X[:120], labels[:120], X[120:], cache_size=cache_size)


@pytest.mark.parametrize(("kernel", "cache_size"), [("rbf", 200), ("rbf", 0.01), ("linear", 200)])
def test_many_sparse_columns(kernel, cache_size):
    rng = np.random.default_rng(0)
    columns = np.c_[rng.integers(0, 30, (400, 5)), rng.integers(30, 50_000, (400, 15))].astype("i4")
    rows = np.repeat(np.arange(400, dtype="i4"), 20)
    text = sparse.csr_array((rng.uniform(size=8000), (rows, columns.ravel())), (400, 50_000))
    labels, params = columns[:, 0] % 2, {"kernel": kernel, "cache_size": cache_size}
    assert_same("SVC", text[:300], labels[:300], text[300:], **params)
    tracemalloc.start()
    SVC(**params).fit(text[:300], labels[:300]).predict(text[300:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * 50_000 * 8 / 10


def test_zero_weights_leave_support_in_the_callers_numbering():
    kept = np.arange(120) % 3 > 0
    ours = SVC(gamma=0.3, tol=1e-8).fit(X, LABELS, sample_weight=kept)
    theirs = svm.SVC(gamma=0.3, tol=1e-8).fit(X[kept], LABELS[kept])
    assert_array_equal(ours.support_, np.flatnonzero(kept)[theirs.support_])
    assert_array_equal(ours.support_vectors_, X[ours.support_])


@pytest.mark.parametrize(
    ("params", "X", "y"),
    [
        ({"kernel": "poly", "degree": 2, "gamma": 1}, [[3, 1.5e5], [4, 1.5e5]], [0, 1]),
        ({"kernel": "poly", "degree": 2}, [[3, 1.5e5], [4, 1.5e5]], [0, 1]),
        ({"kernel": "linear"}, 1e3 * wave(40, 2)[0], np.arange(40) % 2),
    ],
)
def test_badly_scaled_problems_end(params, X, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = SVC(**params).fit(X, y)
    assert len(caught) == model.fit_status_
    assert all(w.category is ConvergenceWarning and "gap" in str(w.message) for w in caught)
    assert np.isfinite(model.decision_function(X)).all()


def test_max_iter():
    with pytest.warns(ConvergenceWarning, match="gap.*scaling"):
        assert list(SVC(max_iter=5).fit(X, LABELS > 1).n_iter_) == [5]


def test_constant_features_and_no_support_vectors():
    constant = SVC().fit(np.full((120, 3), 0.1), LABELS)
    assert constant._kernel.gamma == 1
    flat = SVR(epsilon=10).fit(X, LABELS)
    assert len(flat.support_) == 0
    assert_allclose(flat.predict(QUERIES), 1.5)


def test_warm_start_and_progress(capsys):
    model = SVC(warm_start=True).fit(X, LABELS)
    assert capsys.readouterr().err == ""
    assert model.set_params(verbose=True).fit(X, LABELS).n_iter_.sum() < 20
    assert "fitting" in capsys.readouterr().err
    assert list(model.fit(X, LABELS > 1).classes_) == [False, True]


def test_probabilities_and_thresholds_for_a_rare_class():
    X, labels = blobs(500)
    kept = (labels == 0) | (np.arange(500) < 50)
    X, labels, (X_test, y_test) = X[kept], labels[kept], blobs(400, seed=1)
    ours, theirs = (
        CalibratedClassifierCV(kind(class_weight="balanced"), ensemble=False).fit(X, labels)
        for kind in (SVC, svm.SVC)
    )
    assert_allclose(ours.predict_proba(X_test), theirs.predict_proba(X_test), atol=2e-3)
    tuned = TunedThresholdClassifierCV(ours, cv=2).fit(X, labels)
    recalls = [recall_score(y_test, model.predict(X_test)) for model in (ours, tuned)]
    assert recalls[1] > recalls[0] + 0.1


def test_many_classes_and_queries():
    X, labels = blobs(450, 13, spread=0.3)
    assert_same("SVC", X[:130], labels[:130], X[130:], decision_function_shape="ovo")


def test_whole_weights_equal_repeated_rows():
    counts = np.arange(120) % 3
    weighted = SVC(gamma=0.3, tol=1e-8).fit(X, LABELS, sample_weight=counts)
    repeated = SVC(gamma=0.3, tol=1e-8).fit(X.repeat(counts, 0), LABELS.repeat(counts))
    assert_allclose(*(m.decision_function(QUERIES) for m in (weighted, repeated)), atol=1e-6)
