import dataclasses
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern import estimators
from jaxkern.storage.schemas import SCHEMAS
from tests.storage.subjects import FRAME, LABELS, LIKE, X, Y, outputs, subjects

HERE = Path(__file__).parent


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def test_predictions_are_bit_equal_in_a_fresh_process(path):
    jk.save(path, saved := subjects())
    program = (
        "import sys; from tests.storage.subjects import LIKE, jk, outputs\n"
        "jk.save(sys.argv[1], outputs(jk.load(sys.argv[1], like=LIKE)))"
    )
    subprocess.run([sys.executable, "-c", program, path], cwd=HERE.parents[1], check=True)
    found = jk.load(path)
    for name, expected in outputs(saved).items():
        assert_array_equal(found[name], expected, name, strict=True)


@pytest.mark.parametrize("fixture", sorted(HERE.glob("format_*.npz")), ids=lambda path: path.stem)
def test_released_formats_still_open_and_save_again(fixture, path):
    jk.save(path, jk.load(fixture, like=LIKE))
    saved, expected = jk.load(path, like=LIKE)
    for name, found in outputs(saved).items():
        if expected[name].dtype == object:
            assert_array_equal(found, expected[name], name)
        else:
            # A saved model is fitted anew, and an SVM's fit is defined only to its `tol`.
            atol = getattr(saved[name], "tol", 1e-4) if name.endswith(" model") else 1e-4
            # So a row that lies on a one-class model's boundary may fall on either side.
            is_decided = ...
            if name == "one class model":
                is_decided = np.abs(saved[name].fit(X).decision_function(X)) > atol
                assert is_decided.sum() > 5
            assert_allclose(found[is_decided], expected[name][is_decided], 1e-4, atol, err_msg=name)
    if "search" in saved:
        assert saved["search"].cv_results_["param_svc__class_weight"].mask.any()
        assert clone(saved["GaussianProcessRegressor"]).get_params()["ard"] is False


def test_every_field_is_stored_or_known_to_be_derived():
    for kind, schema in SCHEMAS.items():
        fields = {field.name: None for field in dataclasses.fields(kind)}
        vars(blank := object.__new__(kind)).update(fields)
        assert fields.keys() - schema.pack(blank).keys() <= {"count", "digits", "factor"}, kind
    exported = [getattr(jk, name) for name in jk.__all__]
    assert {kind for kind in exported if dataclasses.is_dataclass(kind)} - {*SCHEMAS} == {
        jk.Kernel,
        jk.Model,
        jk.Tunable,
    }


def test_a_process_is_saved_without_its_factor(path):
    rows = np.random.default_rng(0).normal(size=(500, 5))
    jk.save(
        path, estimators.GaussianProcessRegressor(optimizer=None, alpha=0.1).fit(rows, rows[:, 0])
    )
    assert path.stat().st_size < 3 * rows.nbytes
    (loaded := jk.load(path)).predict(X)
    assert loaded.fitted_.factor is None
    loaded.predict(X, return_std=True)
    assert loaded.fitted_.factor is not None


def wrapped():
    """What the manual tells users to build."""
    scaled = make_pipeline(StandardScaler(), estimators.SVC())
    yield from (CalibratedClassifierCV(scaled, method=m, cv=2) for m in ("isotonic", "temperature"))
    calibrated = CalibratedClassifierCV(scaled, cv=2, ensemble=False)
    yield TunedThresholdClassifierCV(calibrated, scoring="balanced_accuracy", cv=2)
    yield GridSearchCV(estimators.SVC(), {"C": [1, 2]}, scoring=make_scorer(f1_score), cv=2)
    for columns in (
        FRAME.columns[:2],
        FRAME.max() > 2,
        make_column_selector(dtype_include=np.number),
    ):
        yield make_pipeline(make_column_transformer((StandardScaler(), columns)), estimators.SVC())


@pytest.mark.parametrize("model", [*wrapped()], ids=lambda model: type(model).__name__)
def test_wrapped_estimators(model, path):
    jk.save(path, model.fit(FRAME, LABELS == 0))
    loaded, method = (
        jk.load(path),
        "predict_proba" if hasattr(model, "predict_proba") else "predict",
    )
    for other in (loaded, clone(loaded).fit(FRAME, LABELS == 0)):
        assert_array_equal(getattr(other, method)(FRAME), getattr(model, method)(FRAME))


def test_routing_requests(path):
    with sklearn.config_context(enable_metadata_routing=True):
        model = estimators.KernelRidge().set_fit_request(sample_weight="fitting")
        jk.save(path, make_pipeline(StandardScaler(), model))
        found = jk.load(path).fit(X, Y, fitting=LABELS).predict(X)
    scaled = StandardScaler().fit_transform(X)
    assert_allclose(found, estimators.KernelRidge().fit(scaled, Y, LABELS).predict(scaled))


@pytest.mark.skipif(os.name != "posix", reason="It needs FIFOs and groups.")
def test_special_files_stay_and_a_file_keeps_its_access(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ValueError, match="not a regular file"):
        jk.save(pipe, jk.RBF())
    assert pipe.is_fifo()
    path.touch(0o640)
    os.chown(path, -1, group := 4321 if os.geteuid() == 0 else os.getgroups()[-1])
    jk.save(path, jk.RBF())
    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (group, 0o640)


def test_a_small_file_cannot_become_a_large_object(path):
    def manifest(node):
        return np.frombuffer(json.dumps({"jaxkern": 2, "arrays": 1, "object": node}).encode(), "u1")

    np.savez_compressed(path, np.zeros(10), manifest=manifest(["array", 0]))
    with pytest.raises(ValueError, match="compressed"):
        jk.load(path)
    np.savez(path, np.zeros(10), manifest=manifest(["masked", ["range", 0, 10**13, 1], False]))
    with pytest.raises(ValueError, match="needs arrays"):
        jk.load(path)
    np.savez(path, manifest=manifest(["array", 0]))
    with zipfile.ZipFile(path, "a") as archive, archive.open("arr_0.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match="size that its header says"):
        jk.load(path)


class Unregistered(jk.RBF):
    pass


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        (jk.Warped(jk.RBF(), lambda x: x), "Cannot save <function <lambda>"),
        (estimators.SVC(kernel=lambda X, Z: X @ Z.T), "Cannot save <function <lambda>"),
        (jk.Ridge(Unregistered()), "jaxkern.register"),
        (sum([jk.RBF()] * 102), "100 levels"),
    ],
)
def test_refusal_leaves_the_old_file(subject, message, path):
    jk.save(path, jk.RBF(3))
    with pytest.raises((TypeError, ValueError), match=message):
        jk.save(path, subject)
    assert jk.load(path).gamma == 3 and [*path.parent.iterdir()] == [path]


def test_interrupted_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(file, *arrays, **named):
        file.write(b"PK")
        raise OSError("No space left on device")

    jk.save(path, jk.RBF(3))
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        jk.save(path, jk.RBF(4))
    assert jk.load(path).gamma == 3 and [*path.parent.iterdir()] == [path]


def test_network_weights_go_into_the_template(path):
    def kernel(seed, width=4, activation=jax.nn.relu):
        return jk.Warped(jk.RBF(), eqx.nn.MLP(5, 2, width, 1, activation, key=jax.random.key(seed)))

    jk.save(path, saved := kernel(1) + kernel(2))
    assert_array_equal(jk.load(path, like=kernel(3))(X), saved(X))
    for like in (None, kernel(3, width=5), kernel(3, activation=jax.nn.gelu)):
        with pytest.raises(ValueError, match="like="):
            jk.load(path, like=like)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"jaxkern": 3}, "Upgrade jaxkern"),
        ({"jaxkern": 2, "arrays": 0, "object": ["object", "Linear", {}, 2]}, "Upgrade jaxkern"),
        ({"other": 1}, "not a jaxkern file"),
        ({"jaxkern": 1, "arrays": 0, "object": ["named", "os.system"]}, "not registered"),
        ({"jaxkern": 1, "arrays": 0, "object": ["object", "RBF", {}]}, "damaged"),
        ({"jaxkern": 1, "arrays": 0, "object": ["object", "RBF", {"gamma": -1.0}]}, "negative"),
        ({"jaxkern": 1, "arrays": 1, "object": ["array", 0]}, "allow_pickle"),
    ],
)
def test_foreign_and_newer_files(manifest, message, path):
    text = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    np.savez(path, np.array([{}]), manifest=text)
    with pytest.raises(ValueError, match=message):
        jk.load(path)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_damage_gives_a_clear_error_or_the_right_model(tmp_path_factory, place, flip):
    path, fitted = tmp_path_factory.getbasetemp() / "damaged.npz", jk.Ridge(jk.RBF()).fit(X, Y)
    jk.save(path, fitted)
    content = bytearray(path.read_bytes())
    content[at := int(place * len(content))] ^= flip
    path.write_bytes(content if flip % 8 else content[:at])
    try:
        loaded = jk.load(path)
    except ValueError as error:
        assert "damaged" in str(error)
    else:
        assert eqx.tree_equal(loaded, fitted)
