import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from experiments import many_hosts
from tests.kernels.zoo import CASES
from tests.oracles import wave

ROOT = Path(__file__).parents[1]


def launch(*arguments, devices=1):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def answers(*processes):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def assert_equal_answers(found, expected):
    for name in expected:
        assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


def slopes():
    X, y = wave(100)
    model = jk.Ridge(jk.RBF(0.5), 0.1, solver=jk.Nystrom(20))
    with jax.enable_x64(True):
        slope = jax.grad(lambda model: model.fit(X, y).predict(X).sum())(model)
    return {"gradient": [float(slope.alpha), float(slope.kernel.gamma)]}


def test_four_devices_give_the_one_device_answer():
    program = (
        "import jax, json; from tests.test_devices import many_hosts, slopes\n"
        "with jax.set_mesh(jax.make_mesh((2, 2), ('a', 'b'))):\n"
        "    assert 'shard_map' in str(jax.make_jaxpr(many_hosts.jk.Ridge(many_hosts.jk.RBF())"
        ".fit([0.0], [1.0]).predict)(jax.numpy.ones(8)))\n"
        "    print(json.dumps(many_hosts.predictions(1500) | slopes()))"
    )
    [found] = answers(launch("-c", program, devices=4))
    assert_equal_answers(found, many_hosts.predictions(1500) | slopes())


def test_two_processes_give_the_one_device_answer():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = "-m", "experiments.many_hosts", "--coordinator", address, "--processes", 2
    processes = [launch(*command, "--process", number, "--rows", 1500) for number in range(2)]
    for found in answers(*processes):
        assert_equal_answers(found, many_hosts.predictions(1500))


def predicted(model, X, y):
    return model.fit(X, y).predict(X).sum()


def posterior(model, X, y):
    fitted = model.fit(X, y)
    return fitted.variance(X).sum() + fitted.sample(X[:5]).sum()


LABELS = np.arange(300) % 3
KERNEL = jk.RBF(0.3)
PROGRAMS = {
    "kernels": (
        [kernel for kernel, _ in CASES.values()],
        lambda ks, X, y: sum(k(X).sum() for k in ks),
    ),
    "ridge": (jk.Ridge(KERNEL, fit_intercept=True), predicted),
    "CG": (jk.Ridge(KERNEL, solver=jk.CG()), predicted),
    "Nystrom": (
        jk.Ridge(KERNEL, solver=jk.Nystrom(20)),
        lambda *a: predicted(*a) + jk.loo_loss(*a),
    ),
    "leave-one-out": (jk.Ridge(KERNEL), jk.loo_loss),
    "sketch": (
        jk.Ridge(KERNEL),
        lambda m, X, y: m.leave_one_out(X[:256], y[:256], 1 + 0 * y[:256], True).sum(),
    ),
    "many folds": (jk.Ridge(KERNEL), lambda *arguments: jk.cv_loss(*arguments, 10)),
    "posterior": (jk.GaussianProcess(KERNEL), posterior),
    "likelihood": (jk.GaussianProcess(KERNEL), jk.marginal_loss),
    "PCA": (jk.PCA(KERNEL, 2), predicted),
    "Nystrom PCA": (jk.PCA(KERNEL, 2, jk.Nystrom(20)), predicted),
    "SVM regressor": (jk.SVMRegressor(KERNEL), predicted),
    "SVM folds": (jk.SVMClassifier(KERNEL), lambda model, X, y: jk.cv_loss(model, X, LABELS)),
}


@pytest.mark.parametrize(("model", "function"), PROGRAMS.values(), ids=PROGRAMS)
def test_lowers_for_accelerators_with_products_in_full_precision(model, function, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")  # Chooses their block sizes.
    program = jax.jit(
        lambda X, y: eqx.filter_value_and_grad(function)(jk.params.cast(model, X.dtype), X, y)
    )
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(300, 5), (300,)])
    text = jax.export.export(program, platforms=["cuda", "tpu"])(*shapes).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
