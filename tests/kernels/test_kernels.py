import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as gp

import jaxkern as jk
from tests.kernels.zoo import NETWORK, Cauchy
from tests.oracles import assert_gradient, rbf, wave


@pytest.mark.parametrize("features", [2, 10])
@pytest.mark.parametrize(("dtype", "offset", "tol"), [("f4", 1e4, 2e-6), ("f8", 1.7e9, 1e-14)])
def test_large_offset(features, dtype, offset, tol):
    X = (offset + wave(50, features)[0]).astype(dtype)
    centred = X.astype(float) - offset
    K = jk.RBF(0.2)(X)
    assert K.dtype == dtype
    assert_allclose(K, rbf(centred, centred, 0.2), atol=tol)
    assert (np.diag(K) == 1).all()


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_nearly_equal_rows(nu, x64):
    X = wave(10, 8)[0]
    X = np.vstack([X, X, X + 1e-9])
    assert_allclose(jk.Matern(nu, 0.5)(X, X), gp.Matern(1, nu=nu)(X), atol=1e-13)
    slopes = jax.grad(lambda kernel, X: kernel(X).sum(), (0, 1))(jk.Matern(nu, 0.5), X)
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(slopes))


@pytest.mark.parametrize("features", [1, 6])
@pytest.mark.parametrize(
    ("kernel", "factor"),
    [(jk.RBF(0.7), -2), (jk.Matern(1.5, 0.7), -6), (jk.Matern(2.5, 0.7), -10 / 3)],
)
def test_second_derivative_at_zero(kernel, factor, features, x64):
    z = np.linspace(1, 2, features)
    for function in (lambda x: kernel(x[None], z[None])[0, 0], lambda x: kernel.pair(x, z)):
        assert_allclose(jax.hessian(function)(z), factor * 0.7 * np.eye(features), atol=1e-12)


def test_second_derivative_at_a_kink_is_finite(x64):
    z = np.ones(3)
    assert np.isfinite(jax.hessian(lambda x: jk.Matern(0.5)(x[None], z[None]).sum())(z)).all()


@pytest.mark.parametrize("X", [[[0, 1], [1, 1]], np.array([[False, True], [True, True]]), [3, 4]])
def test_integer_and_boolean_input(X):
    assert_allclose(jk.RBF(gamma=1)(X)[0], [1, np.exp(-1)], 1e-15)


def test_integer_hyperparameter_has_a_gradient():
    slope = jax.grad(lambda kernel: kernel([0.0], [1.0])[0, 0])(jk.RBF(gamma=1))
    assert_allclose(slope.gamma, -np.exp(-1), 1e-6)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: jk.RBF(-1), "gamma must not be negative"),
        (lambda: jk.Matern(gamma=[1, np.nan]), "gamma must be finite"),
        (lambda: jk.RBF("scale"), "gamma must be numeric"),
        (lambda: jk.RBF([1, 2])(np.ones((4, 3))), "gamma has shape"),
        (lambda: jk.Matern(nu=2), "nu must be"),
        (lambda: jk.Polynomial(2.5), "degree must be"),
        (lambda: -1 * jk.RBF(), "value must not be negative"),
        (lambda: jk.RBF()(np.ones((4, 3)), np.ones((4, 2))), "Z has 2 features"),
        (lambda: (2 * jk.Chi2())(-np.ones((2, 2))), "without negative values"),
        (lambda: jk.RBF().on([0, 3])(np.ones((4, 3))), "do not fit X's 3 features"),
        (lambda: jk.RBF().on(0.5), "columns must be"),
        (lambda: jk.RationalQuadratic([1, 2])(np.ones((4, 3))), "length_scale has shape"),
        (lambda: jk.Polynomial(30)(1e6 * np.eye(3)), "overflow"),
    ],
)
def test_errors_name_the_cause(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_overriding_pair_overrides_the_matrix():
    class Doubled(jk.RBF):
        def pair(self, x, z):
            return 2 * super().pair(x, z)

    X = wave(5)[0]
    assert_allclose(Doubled(0.3)(X), 2 * rbf(X, X, 0.3))


@pytest.mark.parametrize("kind", [Cauchy, jk.Laplacian, jk.Chi2])
def test_gradient_takes_bounded_memory(kind, x64):
    X = jax.ShapeDtypeStruct((1000, 200), np.float64)
    slope = jax.jit(jax.grad(lambda scale, X: kind(scale)(X).sum()))
    assert slope.lower(2.0, X).compile().memory_analysis().temp_size_in_bytes < 1000**2 * 8 * 30


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_check_psd_exposes_impostors(dtype):
    X = wave(300)[0].astype(dtype)
    for kernel in (jk.Linear(), jk.Polynomial(), jk.RBF(1e-3)):
        assert jk.check_psd(kernel, 30 * X).is_psd
    for impostor in (lambda x, z: -jnp.sum((x - z) ** 2), jk.Sigmoid(2, -1)):
        found = jk.check_psd(impostor, X)
        assert found.is_symmetric and not found.is_psd
        assert found.min_eigenvalue == found.eigenvalues.min() < -1
    assert not jk.check_psd(lambda x, z: x[0] * z[1], X).is_symmetric


def test_rows_of_zeros(x64):
    X = np.array([[0.0, 0], [1, 0]])
    for kernel, corner in [(jk.Cosine(), 0), (jk.Tanimoto(), 1), (jk.Chi2(), 1)]:
        assert kernel(X, X)[0, 0] == corner
        assert np.isfinite(jax.grad(lambda X, kernel=kernel: kernel(X).sum())(X)).all()


def test_periodic_with_timestamps():
    seconds = np.arange(0, 200_000, 7919.0)
    kernel = jk.Periodic(period=86_400)
    assert_allclose(kernel(1.7e15 + seconds), gp.ExpSineSquared(1, 86_400)(seconds[:, None]), 1e-12)


def test_network_weights_are_tuned_as_real_numbers():
    X, y = wave(60, 5)
    model = jk.Ridge(jk.Warped(jk.RBF(), NETWORK), 0.1)
    params, _ = jk.unconstrain(model)
    assert_allclose(
        params["kernel__function__weights__layers__0__weight"], NETWORK.layers[0].weight
    )
    assert [*jk.unconstrain(model, "kernel__function")[0]] == ["kernel__kernel__gamma", "alpha"]
    with pytest.warns(jk.ConvergenceWarning):
        result = jk.tune(model, X, y, max_steps=30)
    assert result.loss < jk.loo_loss(model, X, y) / 5
    assert (result.model.kernel.function.layers[0].weight * NETWORK.layers[0].weight < 0).any()


def test_a_width_for_each_chosen_column():
    X, y = wave(100, 4)
    result = jk.tune(jk.Ridge(jk.Laplacian().on([0, 1]) + jk.Linear().on(3)), X, y, ard=True)
    useful, noise = result.model.kernel.k1.kernel.gamma
    assert useful > 5 * noise


def test_many_tiles():
    X, Z = wave(700)[0], wave(300, seed=1)[0]
    assert_allclose(jk.RBF(0.3)(X), rbf(X, X, 0.3))
    assert_allclose(jk.RBF(0.3)(Z, X), rbf(Z, X, 0.3))


def test_period_gradient_on_a_grid(x64):
    assert_gradient(lambda kernel: kernel([1.0], [0.03])[0, 0], jk.Periodic(period=0.1))


def test_sigmoid_is_accurate_at_every_scale():
    x = np.r_[0, np.logspace(-300, 3, 200), -np.logspace(-3, 3, 55)]
    assert_allclose(jk.Sigmoid(1, 0)(x, [1.0])[:, 0], np.tanh(x), 3e-14)
