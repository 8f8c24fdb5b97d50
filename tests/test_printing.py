import jax
import numpy as np

import jaxkern as jk
from tests.kernels.zoo import NETWORK
from tests.oracles import wave


def test_kernels_and_models_show_their_values():
    kernel = 2.0 * (jk.RBF([0.5, 1 / 3]) + jk.Linear()).on([0, 2])
    assert repr(kernel) == "Constant(value=2) * (RBF(gamma=[0.5, 0.3333]) + Linear()).on([0, 2])"
    assert repr(jk.SVMRegressor(jk.RBF(np.ones(99)), tol=0.1)) == (
        "SVMRegressor(kernel=RBF(gamma=<99 values>), tol=0.1, C=1, epsilon=0.1)"
    )
    assert repr(jk.Warped(jk.Linear(), NETWORK)).endswith("function=MLP(34 weights))")


def test_fits_and_results_are_brief():
    X, y = wave(100)
    result = jk.tune(jk.Ridge(jk.RBF()), X, y)
    assert f"loss={result.loss:.4g}" in repr(result) and len(repr(result)) < 200
    assert "centers=<100 × 3 values>" in repr(result.fitted) and "Info(OK" in repr(result.fitted)


def test_traced_values_print():
    printed = []
    jax.eval_shape(lambda gamma: printed.append(repr(jk.RBF(gamma))), 1.0)
    assert "Tracer" in printed[0]
