import functools
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import recall_score
from sklearn.model_selection import TunedThresholdClassifierCV

import jaxkern as jk
from jaxkern import estimators
from jaxkern.estimators import SVC, SVR, OneClassSVM
from tests.oracles import blobs, rbf, shared_letters, wave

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
            assert len({sparse.issparse(getattr(one, attribute)) for one in (ours, theirs)}) == 1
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
    with pytest.warns(ConvergenceWarning, match=r"^Solver terminated early \(max_iter=5.*gap"):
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


@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM"])
def test_sparse_rows_give_sparse_coefficients(name, tmp_path):
    rows = sparse.csr_array(X + 3)
    assert_same(name, rows, LABELS, QUERIES + 3, kernel="linear")
    with config_context(sparse_interface="sparray"):
        model = getattr(estimators, name)(kernel="linear").fit(rows, LABELS)
        assert type(model.dual_coef_) is type(model.coef_) is sparse.csr_array
    jk.save(tmp_path / "model.npz", model)
    assert_allclose(jk.load(tmp_path / "model.npz").coef_.toarray(), model.coef_.toarray())


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_coef_is_read_only(container):
    coef = SVC(kernel="linear").fit(container(X), LABELS).coef_
    with pytest.raises(ValueError, match=r"(?i)read-only|writeable"):
        coef[0, 0] = 0


def test_negative_weights_leave_their_rows_out():
    weight = np.arange(120) % 3 - 1
    with pytest.warns(UserWarning, match="negative sample_weight"):
        model = SVC().fit(X, LABELS, sample_weight=weight)
    assert_array_equal(model.dual_coef_, SVC().fit(X, LABELS, sample_weight=weight > 0).dual_coef_)


@pytest.mark.parametrize(
    ("X", "weight", "message"),
    [
        (X, -np.ones(120), "zero or negative weights"),
        (X, LABELS == 0, "the same class"),
        (1e200 * X, None, "variance of X overflows"),
    ],
)
def test_hopeless_input_is_refused(X, weight, message):
    with pytest.raises(ValueError, match=message):
        SVC().fit(X, LABELS, sample_weight=weight)


@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_infinite_C_is_a_hard_margin(name):
    assert_same(name, X[:30], LABELS[:30], QUERIES, C=np.inf, gamma=2)


def test_infinite_C_is_neither_warm_started_nor_tuned():
    rows, labels = X[:40], LABELS[:40] > 1
    cold = SVC(C=np.inf, gamma=2).fit(rows, labels)
    warm = SVC(gamma=2, warm_start=True).fit(rows, labels).set_params(C=np.inf).fit(rows, labels)
    assert_array_equal(warm.dual_coef_, cold.dual_coef_)
    assert list(estimators.GradientSearchCV(cold).fit(rows, labels).best_params_) == ["gamma"]


def test_infinite_C_warns_where_no_margin_exists():
    with pytest.warns(ConvergenceWarning):
        SVC(C=np.inf, kernel="linear", max_iter=1000).fit(X, np.arange(120) % 2)


def test_break_ties_with_pairs_refuses_only_to_predict():
    model = SVC(break_ties=True, decision_function_shape="ovo").fit(X, LABELS)
    assert model.decision_function(QUERIES).shape == (50, 6)
    with pytest.raises(ValueError, match="break_ties"):
        model.predict(QUERIES)


@pytest.mark.parametrize("break_ties", [False, True])
def test_exact_ties_fall_as_in_scikit_learn(break_ties):
    assert_same("SVC", np.eye(3), [0, 1, 2], np.full((1, 3), 99), gamma=99, break_ties=break_ties)


def test_one_class_with_a_threshold_of_zero():
    half = np.array([[1.0, 1], [1, 2], [2, 1]])
    rows = np.r_[-half[::-1], half]
    model = OneClassSVM(kernel="sigmoid", gamma=1).fit(rows)
    expected = np.tanh(rows @ model.support_vectors_.T) @ model.dual_coef_[0]
    assert_allclose(model.decision_function(rows), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["SVC", "SVR", "OneClassSVM"])
@pytest.mark.parametrize("form", [str, list])
def test_callable_kernel_on_objects(name, form):
    words = [form(word) for word in ["kernel", "ridge", "dual", "margin", "vector", "box"]]
    assert_same(name, words, [0, 1, 0, 1, 1, 0], [form("grid"), form("lab")], kernel=shared_letters)
