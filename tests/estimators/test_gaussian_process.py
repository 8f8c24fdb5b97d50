import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn import gaussian_process
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import kernels as k

import jaxkern as jk
from jaxkern.estimators import GaussianProcessRegressor
from tests.oracles import rmse, shared_letters, wave

X, Y = wave(40)
Z = wave(9, seed=1)[0]


class OwnNoise(k.WhiteKernel):
    pass


class SharedLetters(k.GenericKernelMixin, k.Kernel):
    def __init__(self):
        pass

    def __call__(self, X, Y=None, eval_gradient=False):
        K = shared_letters(X, X if Y is None else Y)
        return (K, np.empty((*K.shape, 0))) if eval_gradient else K

    def diag(self, X):
        return np.diag(self(X))

    def is_stationary(self):
        return False


def both(X, y, **params):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kinds = GaussianProcessRegressor, gaussian_process.GaussianProcessRegressor
        return [kind(**params).fit(X, y) for kind in kinds]


@pytest.mark.parametrize(
    ("kernel", "y", "params"),
    [
        (2 * k.RBF([1, 2, 3]) + k.WhiteKernel(0.1), Y, {}),
        (k.DotProduct(2) ** 2 * (k.Matern(2, nu=0.5) + k.WhiteKernel(0.1)), np.c_[Y, 9 * Y**2], {}),
        (
            k.RationalQuadratic(2, 0.5, alpha_bounds="fixed") + 0.01 * k.ExpSineSquared(3, 5),
            Y[:, None],
            {"alpha": np.linspace(0.1, 0.3, 40)},
        ),
        (
            k.Matern(2, nu=3.3) + k.PairwiseKernel(0.2, metric="laplacian") + OwnNoise(0.3),
            Y,
            {"alpha": 0.1},
        ),
    ],
)
def test_equals_scikit_learn_at_fixed_hyperparameters(kernel, y, params):
    ours, peer = both(X, y + 5, kernel=kernel, optimizer=None, normalize_y=True, **params)
    for request in ("return_std", "return_cov"):
        found, expected = (model.predict(Z, **{request: True}) for model in (ours, peer))
        for part, reference in zip(found, expected, strict=True):
            assert_allclose(part, reference, 1e-8, 1e-10, strict=True)
    for name in ("alpha_", "L_", "y_train_", "log_marginal_likelihood_value_"):
        assert_allclose(getattr(ours, name), getattr(peer, name), 1e-8, 1e-10)
    assert_allclose(ours.sample_y(Z, 2), peer.sample_y(Z, 2), atol=1e-6)
    found, expected = (m.log_marginal_likelihood(kernel.theta + 0.1, True) for m in (ours, peer))
    assert_allclose(found[0], expected[0], 1e-8)
    assert_allclose(found[1], expected[1], 1e-3)  # Some of the peer's are differences.


def test_prior_before_fit():
    params = {"kernel": 2 * k.RBF() + k.WhiteKernel(0.25), "n_targets": 2}
    mean, deviation = GaussianProcessRegressor(**params).predict(Z, return_std=True)
    assert_allclose([mean, deviation], [np.zeros((9, 2)), np.full((9, 2), 1.5)])


def seasonal():
    t = np.random.default_rng(0).uniform(0, 10, 150)
    noise = np.random.default_rng(1).normal(0, 0.2, 150)
    kernel = 9 * k.RBF(20) + 1.0 * k.ExpSineSquared(1, 1.02) + k.WhiteKernel(0.1)
    return t[:, None], 0.1 * t**2 + np.sin(2 * np.pi * t) + noise, {"kernel": kernel}


@pytest.mark.parametrize(
    ("X", "y", "params"),
    [
        seasonal(),
        (*wave(450), {"kernel": 1.0 * k.RBF([1, 1, 1], (0.1, 30)) + k.WhiteKernel()}),
        (X, np.sin(X[:, 0]), {"n_restarts_optimizer": 1, "random_state": 0}),
        (X, 1e4 * Y, {"alpha": 1e6}),
        (X[:1], Y[:1], {}),
        (X, np.full(40, 0.1), {"normalize_y": True, "alpha": 1e-6}),
    ],
)
def test_tuning_reaches_scikit_learns_likelihood(X, y, params):
    ours, peer = both(X, y, **params)
    assert ours.log_marginal_likelihood_value_ >= peer.log_marginal_likelihood_value_ - 1e-2
    recomputed = peer.log_marginal_likelihood(ours.kernel_.theta)
    assert_allclose(ours.log_marginal_likelihood_value_, recomputed, atol=0.02)
    low, high = ours.kernel_.bounds.T
    assert ((low - 1e-12 <= ours.kernel_.theta) & (ours.kernel_.theta <= high + 1e-12)).all()


def test_callable_optimizer():
    def optimizer(function, theta, bounds):
        found = minimize(function, theta, method="L-BFGS-B", jac=True, bounds=bounds)
        return found.x, found.fun

    ours, peer = both(X, Y, alpha=0.01, optimizer=optimizer)
    assert_allclose(ours.kernel_.theta, peer.kernel_.theta, atol=1e-5)


@pytest.mark.parametrize("unit", [1, 1e5])
def test_jaxkern_kernel_is_tuned_with_an_amplitude_and_a_noise(unit):
    model = GaussianProcessRegressor(jk.RBF()).set_params(kernel__gamma=2).fit(X, unit * Y)
    peer = both(X, Y, kernel=1.0 * k.RBF() + k.WhiteKernel())[1]
    found, expected = (m.predict(Z, return_std=True) for m in (model, peer))
    assert rmse(np.array(found) / unit, np.array(expected)) < 1e-3
    assert_allclose(model.noise_, unit**2 * peer.kernel_.k2.noise_level, 0.02)

    tuned = model.amplitude_ * k.RBF((2 * model.kernel_.gamma) ** -0.5) + k.WhiteKernel(
        model.noise_
    )
    same = both(X, unit * Y, kernel=tuned, optimizer=None)[1]
    for name in ("alpha_", "L_", "log_marginal_likelihood_value_"):
        assert_allclose(getattr(model, name), getattr(same, name), 1e-7, 1e-12 * unit)


@pytest.mark.parametrize("offset", [1e2, 1e4, 1e5])
def test_targets_with_an_offset(offset):
    X, y = wave(80, 2, noise=0.3)
    mean, deviation = GaussianProcessRegressor(jk.RBF()).fit(X, y + offset).predict(X, True)
    assert rmse(mean - offset, wave(80, 2, noise=0)[1]) < 0.3
    assert_allclose(deviation.mean(), rmse(mean - offset, y), 0.25)


def test_alpha_is_the_floor_of_the_tuned_noise():
    model = GaussianProcessRegressor(jk.RBF(), alpha=0.5).fit(X, Y)
    assert model.noise_ < 1e-3
    assert rmse(model.predict(Z), both(X, Y, alpha=0.5)[1].predict(Z)) < 5e-3


@pytest.mark.parametrize("kernel", [jk.RBF(), 1.0 * k.Matern() + k.WhiteKernel()])
@pytest.mark.filterwarnings("ignore:The optimal value")
def test_a_width_for_each_feature(kernel):
    tuned = GaussianProcessRegressor(kernel, ard=True).fit(*wave(100)).kernel_
    relevance = tuned.gamma if isinstance(tuned, jk.Kernel) else tuned.k1.k2.length_scale**-2
    assert relevance[1] < relevance[0] / 50


def test_showing_a_fit_does_not_assemble_its_factor(monkeypatch):
    model = both(*wave(300), alpha=0.1, optimizer=None)
    assert_allclose(model[0].L_, model[1].L_, atol=1e-12)
    monkeypatch.setattr(
        type(model[0].fitted_), "cholesky_factor", lambda _: pytest.fail("Assembled.")
    )
    assert "GaussianProcessRegressor" in model[0]._repr_mimebundle_()["text/html"]


def test_singular_covariance_raises_as_in_scikit_learn():
    with pytest.raises(np.linalg.LinAlgError, match="alpha"):
        GaussianProcessRegressor(k.DotProduct(), alpha=0, optimizer=None).fit(X, Y)


def test_generic_kernel_on_strings():
    words, queries = ["kernel", "ridge", "dual", "margin", "vector", "box"], ["grid", "lab"]
    kernel = 1.0 * SharedLetters() + k.WhiteKernel(0.1, "fixed")
    prior = GaussianProcessRegressor(kernel).predict(queries, return_std=True)[1]
    assert_allclose(prior**2, [4.1, 3.1])
    ours, peer = both(words, Y[:6], kernel=kernel)
    for request in ("return_std", "return_cov"):
        found, expected = (model.predict(queries, **{request: True}) for model in (ours, peer))
        assert_allclose(np.vstack(found), np.vstack(expected), atol=0.01)


def test_likelihood_without_cloning_sets_the_kernel():
    model = GaussianProcessRegressor(k.RBF(), alpha=0.1, optimizer=None).fit(X, Y)
    likelihood = model.log_marginal_likelihood([0.5])
    assert type(likelihood) is np.float64
    assert model.kernel_.theta == 0
    assert model.log_marginal_likelihood([0.5], clone_kernel=False) == likelihood
    assert_allclose(model.kernel_.theta, 0.5)


def test_each_value_on_a_bound_warns():
    kernel = k.RBF([20, 20, 20], (20, 30)) + k.WhiteKernel(1e-3, (1e-4, 1e-3))
    with pytest.warns(ConvergenceWarning, match="^The optimal value found") as caught:
        GaussianProcessRegressor(kernel).fit(X, Y)
    assert "dimension 0 of parameter k1__length_scale lies on its lower" in str(caught[0].message)
    assert "k2__noise_level lies on its upper bound, 0.001" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"alpha": np.ones(3)}, "same number of entries as y"),
        ({"n_targets": 2}, "number of targets seen"),
        ({"kernel": k.RBF(1, (1, np.inf)), "n_restarts_optimizer": 1}, "all bounds are finite"),
    ],
)
def test_bad_settings_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        GaussianProcessRegressor(**params).fit(X, Y)
