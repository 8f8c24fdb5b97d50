"""What must hold for every model, in both layers."""

import _thread
import copy
import dataclasses
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import decomposition, gaussian_process, kernel_ridge, svm
from sklearn.base import clone
from sklearn.utils import get_tags

import jaxkern as jk
from jaxkern import estimators
from tests.oracles import blobs

X, LABELS = blobs(30)
X = np.round(4 * X)  # Whole numbers, which every dtype holds exactly.
KERNEL = jk.RBF(0.02)
CORE = {
    "ridge": jk.Ridge(KERNEL),
    "CG": jk.Ridge(KERNEL, solver=jk.CG()),
    "Nystrom": jk.Ridge(KERNEL, solver=jk.Nystrom(10)),
    "process": jk.GaussianProcess(KERNEL),
    "PCA": jk.PCA(KERNEL, 2),
    "classifier": jk.SVMClassifier(KERNEL),
    "regressor": jk.SVMRegressor(KERNEL),
    "one class": jk.OneClass(KERNEL),
}
ESTIMATORS = {
    type(model).__name__: model
    for model in [
        estimators.KernelRidge(kernel=KERNEL),
        estimators.KernelRidgeClassifier(kernel=KERNEL),
        estimators.GaussianProcessRegressor(KERNEL, alpha=1.0, optimizer=None),
        estimators.KernelPCA(2, kernel=KERNEL),
        estimators.SVC(kernel=KERNEL),
        estimators.SVR(kernel=KERNEL),
        estimators.OneClassSVM(kernel=KERNEL),
    ]
}
every_model = pytest.mark.parametrize("model", (CORE | ESTIMATORS).values(), ids=CORE | ESTIMATORS)


def fit(model, *data):
    return (model if isinstance(model, jk.Tunable) else clone(model)).fit(*data)


def values(fitted, X):
    name = next(
        name for name in ("decision_function", "transform", "predict") if hasattr(fitted, name)
    )
    return np.asarray(getattr(fitted, name)(X))


@every_model
def test_data_as_users_hold_it(model, tmp_path):
    expected, frame = values(fit(model, X, LABELS), X), pd.DataFrame(X, columns=list("abc"))
    np.save(tmp_path / "X.npy", X)
    for rows, y in [
        (X.tolist(), LABELS.tolist()),
        (
            frame.astype({"a": "Int64", "b": "Float64", "c": "category"}),
            pd.Series(LABELS, dtype="Int64"),
        ),
        (np.asfortranarray(X), LABELS.astype(bool)),
        (np.load(tmp_path / "X.npy", mmap_mode="r"), pd.Series(LABELS, dtype="category")),
        (jnp.asarray(X, int), jnp.asarray(LABELS)),
    ]:
        assert_allclose(values(fit(model, rows, y), rows), expected, atol=1e-12)


@every_model
@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_column_of_targets(model):
    found, expected = (values(fit(model, X, y), X) for y in (LABELS[:, None], LABELS))
    assert_allclose(found.reshape(expected.shape), expected, atol=1e-12)


@every_model
def test_bad_input_names_the_argument(model):
    spoiled = np.r_[np.nan, np.ones(29)]
    cases = [((X * spoiled[:, None], LABELS), "X"), ((X[:0], LABELS[:0]), "no rows|0 sample")]
    if not any(kind in repr(model) for kind in ("PCA", "OneClass")):
        cases += [((X, spoiled), "y"), ((X, LABELS[1:]), "y has 29|inconsistent")]
    if not isinstance(model, estimators.KernelPCA | estimators.GaussianProcessRegressor):
        cases += [((X, LABELS, weight), "sample_weight") for weight in (spoiled, np.ones(29))]
    for data, message in cases:
        with pytest.raises(ValueError, match=message):
            fit(model, *data)
    with pytest.raises(ValueError, match="X has 2 features"):
        values(fit(model, X, LABELS), X[:, :2])


@every_model
def test_columns_in_another_order(model):
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="same order"):
        values(fit(model, frame, LABELS), frame[["c", "b", "a"]])


def test_columns_are_checked_wherever_two_frames_meet(tmp_path):
    frame = pd.DataFrame(X, columns=list("abc"))
    jk.save(tmp_path / "fit.npz", jk.tune(CORE["process"], frame, LABELS).fitted)
    fitted, solver = jk.load(tmp_path / "fit.npz"), jk.Nystrom(centers=frame)
    for action in (
        fitted.variance,
        fitted.covariance,
        fitted.sample,
        jk.Ridge(jk.Linear()).fit(frame, LABELS).predict,
        lambda other: KERNEL(frame, other),
        lambda other: jk.Ridge(KERNEL, solver=solver).fit(other, LABELS),
        lambda other: jk.loo_loss(jk.Ridge(KERNEL, solver=solver), other, LABELS),
    ):
        for other in (frame[["a", "c", "b"]], frame.rename(columns={"b": "c", "c": "d"})):
            with pytest.raises(ValueError, match=r"Column 1 of . is 'c', but 'b'"):
                action(other)
    assert_array_equal(fitted.predict(pd.DataFrame(X)), fitted.predict(X))


@pytest.mark.parametrize("name", ["ridge", "CG", "Nystrom", "process", "PCA", "classifier"])
def test_precomputed_takes_only_row_numbers(name):
    K, rows = KERNEL(X), jk.Precomputed.rows(30)
    model = dataclasses.replace(CORE[name], kernel=jk.Precomputed(K))
    fitted = model.fit(rows, LABELS)
    for wrong in (K, rows - 1, rows + 1, rows / 2):
        for action in (lambda X: model.fit(X, LABELS), fitted.predict, model.kernel):
            with pytest.raises(ValueError, match=r"row numbers|30 features"):
                action(wrong)


@pytest.mark.parametrize(
    ("peer", "y"),
    [
        (kernel_ridge.KernelRidge(), LABELS),
        (decomposition.KernelPCA(2, fit_inverse_transform=True), None),
        (gaussian_process.GaussianProcessRegressor(normalize_y=True, optimizer=None), X[:, :1]),
        (svm.SVC(kernel="linear", tol=1e-8, class_weight="balanced"), (X > 0)[:, :2].sum(1)),
        (svm.SVR(tol=1e-8), X[:, 0]),
        (svm.OneClassSVM(tol=1e-8), None),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_matrix])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_fitted_attributes_mean_what_they_do_in_scikit_learn(peer, y, hold):
    kind = getattr(estimators, type(peer).__name__)
    ours = kind(
        **{name: peer.get_params()[name] for name in peer.get_params().keys() & kind().get_params()}
    )
    rows = hold(X) if get_tags(peer).input_tags.sparse else X
    ours = ours.fit(rows, y)
    peer = clone(peer).fit(X if y is None else rows, y)  # Its PCA cannot invert sparse rows.
    shared = [name for name in dir(peer) if name.endswith("_") and hasattr(ours, name)]
    for name in (name for name in shared if not name.startswith("_") and name != "kernel_"):
        found, expected = (getattr(fitted, name) for fitted in (ours, peer))
        found, expected = (a.toarray() if sparse.issparse(a) else a for a in (found, expected))
        assert np.shape(found) == np.shape(expected), name
        if name != "n_iter_":
            assert_allclose(found, expected, 1e-3, 1e-4, err_msg=name)


@every_model
def test_pickles_copies_and_threads(model):
    expected = values(fitted := fit(model, X, LABELS), X)
    assert_array_equal(values(copy.deepcopy(pickle.loads(pickle.dumps(fitted))), X), expected)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: values(fit(model, X, LABELS), X), range(4)):
            assert_array_equal(found, expected)


def test_joblib_workers():
    fits = [fit(model, X, LABELS) for model in (CORE | ESTIMATORS).values()]
    tasks = (joblib.delayed(getattr(f, "predict", None) or f.transform)(X) for f in fits)
    for fitted, found in zip(fits, joblib.Parallel(2)(tasks), strict=True):
        assert_array_equal(found, (getattr(fitted, "predict", None) or fitted.transform)(X))


@pytest.mark.parametrize("model", [ESTIMATORS["KernelRidge"], ESTIMATORS["SVC"], CORE["process"]])
def test_all_sizes_and_other_hyperparameters_share_code(model, compilations):
    X, labels = blobs(2000)
    for size in [*range(1000, 1050, 7), *range(300, 2000, 170)]:
        changed = jk.RBF(size / 3000)
        other = (
            jk.GaussianProcess(changed)
            if model is CORE["process"]
            else clone(model).set_params(kernel=changed)
        )
        values(other.fit(X[:size], labels[:size]), X[:size])
    assert compilations and max(map(compilations.count, compilations)) <= 2


@pytest.mark.parametrize(
    "model",
    [
        jk.SVMClassifier(jk.Linear(), 1e9, tol=1e-12, max_steps=2**30),
        jk.Ridge(jk.RBF(), 1e-11, solver=jk.CG(1e-15, 10**9, rank=2)),
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_endless_fit_can_be_interrupted(model, request):
    def press_ctrl_c():
        """Repeatedly, since Python drops an interrupt that lands in a garbage collector's hook."""
        while not is_over.wait(2):
            _thread.interrupt_main()

    # A background job starts with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    data, is_over = blobs(2000, spread=30 if hasattr(model, "C") else 1), threading.Event()
    threading.Thread(target=press_ctrl_c).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(*data)
    finally:
        is_over.set()


def test_one_long_compiled_call_can_be_interrupted():
    """In a process of its own, since the device goes on with the abandoned work."""
    program = """
import os, signal, threading, jax, jaxkern as jk
signal.signal(signal.SIGINT, signal.default_int_handler)
class Endless(jk.Kernel):
    def pair(self, x, z):
        return jax.lax.while_loop(lambda value: value > 0, jax.numpy.cos, abs(x - z)[0])
def press_ctrl_c(event, seconds, fun_name=None):
    if "backend_compile" in event and "tile" in fun_name:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
jax.monitoring.register_event_duration_secs_listener(press_ctrl_c)
try:
    jk.Ridge(Endless()).fit([0.0, 1.0], [0.0, 1.0])
except KeyboardInterrupt:
    os._exit(7)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=30).returncode == 7


@pytest.mark.skipif(sys.platform != "linux", reason="It sets a Linux memory limit.")
def test_work_past_the_limits_is_refused_under_a_memory_cap():
    program = """
import resource, numpy as np, pytest, jaxkern as jk
from jaxkern import estimators
resource.setrlimit(resource.RLIMIT_AS, (16 * 2**30,) * 2)
X, kernel = np.random.default_rng(0).normal(size=(100_000, 2)), jk.RBF()
for action in [
    lambda: jk.Ridge(kernel, solver=jk.Cholesky()).fit(X, X[:, 0]),
    lambda: jk.loo_loss(jk.Ridge(kernel), X, X[:, 0]),
    lambda: jk.marginal_loss(jk.GaussianProcess(kernel), X, X[:, 0]),
    lambda: jk.Ridge(kernel, solver=jk.Nystrom(50_000)).fit(X, X[:, 0]),
    lambda: jk.check_psd(kernel, X),
    lambda: kernel(X),
    lambda: estimators.KernelPCA().fit(X),
    lambda: estimators.GaussianProcessRegressor(optimizer=None).fit(X, X[:, 0]),
    lambda: estimators.SVC().fit(X, np.arange(len(X)) % 1000),
]:
    with pytest.raises(MemoryError, match=r"needs [0-9.]+ GB"):
        action()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
