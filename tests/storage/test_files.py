import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern import estimators
from tests.storage.subjects import LIKE, X, Y, outputs, subjects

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


def test_format_1_still_opens():
    saved, expected = jk.load(HERE / "format_1.npz", like=LIKE)
    for name, found in outputs(saved).items():
        if expected[name].dtype == object:
            assert_array_equal(found, expected[name], name)
        else:
            # A saved model is fitted anew, and an SVM's fit is defined only to its `tol`.
            atol = getattr(saved[name], "tol", 1e-4) if name.endswith(" model") else 1e-4
            assert_allclose(found, expected[name], 1e-4, atol, err_msg=name)
    assert saved["search"].cv_results_["param_svc__class_weight"].mask.any()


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
        ({"jaxkern": 2}, "Upgrade jaxkern"),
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
