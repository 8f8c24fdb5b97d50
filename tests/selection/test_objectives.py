import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection as splitters

import jaxkern as jk
from jaxkern.selection.folds import make_splits
from jaxkern.selection.validation import Validation
from tests.oracles import assert_gradient, leave_one_out, refit_loss, ridge_predict, wave

N = 50
X, y = wave(N)
Y = np.c_[y, 1000 + np.sin(X[:, 1])]
WEIGHT = np.random.default_rng(1).uniform(0.3, 3, N)
GROUPS = np.random.default_rng(2).integers(0, 9, N)
GAMMA = np.array([0.7, 0.1, 0.3])
MODEL = jk.Ridge(jk.RBF(GAMMA), 0.05, fit_intercept=True)
SPLITS = {
    "k-fold": list(splitters.KFold(4).split(X)),
    "many folds": list(splitters.KFold(12).split(X)),
    "grouped": list(splitters.LeaveOneGroupOut().split(X, groups=GROUPS)),
    "repeated": list(splitters.RepeatedKFold(n_splits=4, n_repeats=2, random_state=0).split(X)),
    "time series": list(splitters.TimeSeriesSplit(7, gap=2).split(X)),
    "bootstrap": [(np.arange(60) % 35, np.arange(35, N))],
}
LOSSES = {
    "loo": jk.loo_loss,
    "refits": lambda *args, **options: jk.cv_loss(*args, 3, **options),
    "one inverse": lambda *args, **options: jk.cv_loss(*args, 10, **options),
}


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", ["loo", *SPLITS])
def test_loss_equals_refits(name, intercept):
    model, weight = jk.Ridge(jk.RBF(GAMMA), 0.05, intercept), WEIGHT * (np.arange(N) % 9 != 4)
    splits = SPLITS.get(name) or leave_one_out(N)
    function, options = (jk.loo_loss, {}) if name == "loo" else (jk.cv_loss, {"cv": splits})
    for scores in (None, WEIGHT[::-1]):
        found = function(model, X, Y, sample_weight=weight, score_weight=scores, **options)
        assert_allclose(
            found, refit_loss(X, Y, weight, splits, GAMMA, 0.05, intercept, scores), 1e-9
        )


@pytest.mark.parametrize("n", [300, 1600])
def test_several_tiles(n, x64):
    X, y = wave(n)
    found = jk.loo_predict(MODEL, X, y)
    for train, test in leave_one_out(n)[:: n // 2 - 1]:
        expected = ridge_predict(X[train], y[train], np.ones(n - 1), X[test], GAMMA, 0.05, True)
        assert_allclose(found[test], expected, 1e-9)
    assert_gradient(lambda model: jk.loo_loss(model, X, y), MODEL, step=1e-4)


def test_sketched_gradient_is_close(x64):
    (X, y), weight = wave(1024), np.ones(1024)
    values = {"kernel__gamma": MODEL.kernel.gamma, "alpha": MODEL.alpha}
    exact, sketched = (
        Validation.of(MODEL, (X, y, weight, weight), None, sketch=sketch).evaluate(MODEL, values)
        for sketch in (False, True)
    )
    assert_allclose(sketched.loss, exact.loss, 1e-10)
    slopes, estimates = exact.slopes(), sketched.slopes()
    for name, value in values.items():
        error = np.abs(estimates[name] - slopes[name]) * value / exact.loss
        assert 1e-9 < error.max() <= 0.005


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
class TestTransformations:
    def test_gradient(self, loss, x64):
        assert_gradient(lambda a: loss(*a[:3], sample_weight=a[3]), (MODEL, X, Y - Y[0], WEIGHT))

    def test_gradient_of_a_zero_weight(self, loss, x64):
        weight, nudge = WEIGHT * (np.arange(N) != 3), 1e-7 * (np.arange(N) == 3)
        function = jax.jit(
            jax.value_and_grad(lambda w: loss(MODEL, X, y, sample_weight=w, score_weight=WEIGHT))
        )
        value, slope = function(weight)
        assert_allclose(slope[3], (function(weight + nudge)[0] - value) / 1e-7, 1e-4)

    def test_hessian_and_vmap(self, loss, x64):
        def at(point):
            return loss(jk.Ridge(jk.RBF(point[0]), point[1], True), X, y)

        point, steps = np.array([0.4, 0.1]), 1e-6 * np.vstack([np.eye(2), -np.eye(2)])
        slopes = jax.jit(jax.vmap(jax.grad(at)))(point + steps)
        assert_allclose(jax.jit(jax.hessian(at))(point), (slopes[:2] - slopes[2:]) / 2e-6, 1e-5)

    def test_vmap_never_batches_lapack(self, loss, x64):
        batched = jax.vmap(jax.grad(lambda alpha: loss(jk.Ridge(jk.RBF(), alpha), X, y)))
        text = jax.jit(batched).trace(np.ones(3)).lower(lowering_platforms=("cpu",)).as_text()
        calls = [line for line in text.splitlines() if "@lapack_" in line]
        assert calls and not any("tensor<3x" in line for line in calls)


def test_own_loss_and_held_out_predictions():
    absolute = jk.loo_loss(MODEL, X, Y, loss=lambda y, found: jnp.abs(y - found).sum())
    assert_allclose(absolute, np.abs(jk.loo_predict(MODEL, X, Y) - Y).sum(1).mean())
    assert_allclose(jk.cv_loss(MODEL, X, y), np.mean((jk.cv_predict(MODEL, X, y) - y) ** 2))
    untested = np.isnan(jk.cv_predict(MODEL, X, y, SPLITS["time series"]))
    assert list(np.flatnonzero(untested)) == list(range(SPLITS["time series"][0][1][0]))


def test_folds_may_be_traced(x64):
    traced = jax.jit(jk.cv_loss)(MODEL, X, y, SPLITS["many folds"])
    assert_allclose(traced, jk.cv_loss(MODEL, X, y, SPLITS["many folds"]), 1e-10)


def test_groups_stay_together():
    splits = make_splits(None, N, [f"g{group}" for group in GROUPS])
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(N))
    assert all(not set(GROUPS[train]) & set(GROUPS[test]) for train, test in splits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "cv must be from 2"),
        ({"cv": []}, "cv has no folds"),
        ({"cv": [([0, 1], [N])]}, "do not fit X"),
        ({"cv": [([], [1])]}, "training rows"),
        ({"groups": np.zeros(N)}, "number of groups"),
        ({"groups": GROUPS[1:]}, "groups has shape"),
    ],
)
def test_bad_folds(options, message):
    with pytest.raises(ValueError, match=message):
        jk.cv_loss(MODEL, X, y, **options)


def test_loss_surface():
    gammas, alphas = [0.1, 1, 3], [0.01, 1]
    surface = jk.loss_surface(jk.Ridge(jk.RBF()), X, y, {"kernel__gamma": gammas, "alpha": alphas})
    expected = [
        [refit_loss(X, y, np.ones(N), leave_one_out(N), gamma, alpha, False) for alpha in alphas]
        for gamma in gammas
    ]
    assert_allclose(surface, expected, 1e-9)


def test_own_optax_loop(x64):
    params, rebuild = jk.unconstrain(jk.Ridge(2.0 * jk.RBF(5.0), 0.3), fixed=["alpha"])
    assert set(params) == {"kernel__k1__value", "kernel__k2__gamma"}
    function = jax.jit(jax.value_and_grad(lambda params: jk.loo_loss(rebuild(params), X, y)))
    optimizer, before = optax.adam(0.2), function(params)[0]
    state = optimizer.init(params)
    for _ in range(40):
        updates, state = optimizer.update(function(params)[1], state)
        params = optax.apply_updates(params, updates)
    assert function(params)[0] < before / 2
    assert rebuild(params).alpha == 0.3
