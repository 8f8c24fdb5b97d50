import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline

import jaxkern as jk
from jaxkern import estimators
from jaxkern.solvers import choice
from tests.oracles import assert_gradient, rbf, ridge_predict, rmse, wave

X, Y = wave(120)
Z = wave(9, seed=1)[0]
WEIGHT = np.r_[0, np.linspace(0.5, 2, 119)]


def ridge(solver, intercept=True, gamma=0.4, alpha=0.01):
    return jk.Ridge(jk.RBF(gamma), alpha, intercept, solver)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("solver", [jk.CG(), jk.Nystrom(120), jk.Nystrom(centers=np.r_[X, X])])
def test_equals_the_exact_model(solver, intercept):
    y = np.c_[Y + 5, 0 * Y]
    found = ridge(solver, intercept).fit(X, y, WEIGHT).predict(Z)
    assert_allclose(found, ridge_predict(X, y, WEIGHT, Z, 0.4, 0.01, intercept), atol=1e-5)


def test_cg_reports_its_true_residual_and_its_step_limit():
    with pytest.warns(jk.ConvergenceWarning, match="max_steps"):
        fitted = ridge(jk.CG(max_steps=3), False).fit(X, Y)
    residual = (rbf(X, X, 0.4) + 0.01 * np.eye(120)) @ fitted.coef - Y
    assert_allclose(fitted.info.residual, np.linalg.norm(residual) / np.linalg.norm(Y))
    assert fitted.info.steps == 3


def test_cg_gradients_equal_choleskys(x64):
    def slopes(solver):
        def loss(kernel, alpha, X, y, weight):
            return jnp.sin(jk.Ridge(kernel, alpha, True, solver).fit(X, y, weight).predict(Z)).sum()

        return jax.tree.leaves(jax.grad(loss, range(5))(jk.RBF(0.4), 0.01, X, Y, WEIGHT))

    for found, expected in zip(slopes(jk.CG(1e-11)), slopes(None), strict=True):
        assert_allclose(found, expected, 1e-6, 1e-7)


def test_gaussian_process_by_cg():
    dense, free = (jk.GaussianProcess(jk.RBF(), 0.1, solver=s).fit(X, Y) for s in (None, jk.CG()))
    assert_allclose(free.predict(Z), dense.predict(Z), atol=1e-6)
    assert_allclose(free.variance(Z), dense.variance(Z), atol=1e-6)


def test_default_moves_to_cg_when_the_factor_would_not_fit(monkeypatch):
    monkeypatch.setattr(choice, "memory_limit", lambda: 5e4)
    fitted = ridge(None).fit(X, Y)
    assert fitted.info.steps > 5
    assert_allclose(fitted.predict(Z), ridge(jk.Cholesky()).fit(X, Y).predict(Z), atol=1e-5)


@pytest.mark.parametrize("solver", [jk.CG(), jk.Nystrom(50)])
def test_indefinite_kernel_is_refused(solver):
    with pytest.raises(jk.SolveError, match="not positive definite"):
        jk.Ridge(jk.Sigmoid(2, -1), 0.01, solver=solver).fit(X, Y)


@pytest.mark.parametrize("solver", [jk.CG(), jk.Nystrom(50)])
def test_float32_under_jit(solver):
    model = ridge(solver, alpha=0.1)
    found = jax.jit(lambda X, y: model.fit(X, y).predict(Z))(np.float32(X), np.float32(Y))
    assert found.dtype == np.float32
    assert_allclose(found, model.fit(X, Y).predict(Z), atol=5e-3)


@pytest.mark.parametrize(("gamma", "alpha"), [(0.4, 1e-3), (0.01, 1e-7)])
def test_nystrom_streams_a_memory_map(gamma, alpha, tmp_path):
    X, y = wave(20_000)
    np.save(tmp_path / "X.npy", X)
    model = ridge(jk.Nystrom(60), gamma=gamma, alpha=alpha)
    fitted = model.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    # The same problem as ordinary least squares, solved without squaring it.
    K = rbf(fitted.centers, fitted.centers, gamma) + 480 * np.finfo(float).eps * np.eye(60)
    penalty = np.c_[np.sqrt(alpha) * np.linalg.cholesky(K).T, np.zeros(60)]
    design = np.r_[np.c_[rbf(X, fitted.centers, gamma), np.ones(len(X))], penalty]
    solution = np.linalg.lstsq(design, np.r_[y, np.zeros(60)], rcond=1e-15)[0]
    expected = rbf(Z, fitted.centers, gamma) @ solution[:-1] + solution[-1]
    assert_allclose(fitted.predict(Z), expected, atol=2e-4)


def test_nystrom_equals_scikit_learn_on_the_same_centres():
    peer = make_pipeline(Nystroem(gamma=0.4, n_components=30), linear_model.Ridge(0.01)).fit(X, Y)
    solver = jk.Nystrom(centers=peer[0].components_)
    ours = estimators.KernelRidge(0.01, kernel="rbf", gamma=0.4, fit_intercept=True, solver=solver)
    assert_allclose(ours.fit(X, Y).predict(Z), peer.predict(Z), atol=1e-7)
    assert ours.X_fit_.shape == (30, 3)


@pytest.mark.parametrize("intercept", [False, True])
def test_nystrom_leave_one_out(intercept, x64):
    model = ridge(jk.Nystrom(20), intercept)
    same = ridge(jk.Nystrom(centers=model.fit(X, Y, WEIGHT).centers), intercept)
    refits = [same.fit(X, Y, WEIGHT * (np.arange(120) != i)).predict(X[[i]])[0] for i in range(9)]
    assert_allclose(jk.loo_predict(model, X, Y, sample_weight=WEIGHT)[:9], refits, atol=1e-8)
    if intercept:
        assert_gradient(lambda a: jk.loo_loss(*a[:3], sample_weight=a[3]), (model, X, Y, WEIGHT))


def test_nystrom_pca_with_every_row_is_exact():
    exact, full = (jk.PCA(jk.RBF(0.4), 4, solver).fit(X) for solver in (None, jk.Nystrom(500)))
    assert_allclose(full.eigenvalues, exact.eigenvalues)
    assert_allclose(full.transform(Z), exact.transform(Z), atol=1e-7)


def test_tune_searches_a_subsample_and_fits_every_row():
    (X, y), (Z, z) = wave(3000), wave(500, seed=1)
    result = jk.tune(ridge(jk.Nystrom(100)), X, y, max_rows=380)
    assert result.rows == 380 and "380 of the 3,000 rows" in result.message
    assert_allclose(result.fitted.coef, result.model.fit(X, y).coef)
    assert rmse(result.fitted.predict(Z), z) < 0.2


def test_search_estimators_say_how_many_rows_they_searched():
    X, y = wave(600)
    search = estimators.GradientSearchCV(estimators.KernelRidge(kernel="rbf"), cv=3, max_rows=120)
    for fitted in (search, estimators.KernelRidgeCV(max_rows=120)):
        fitted.fit(X, y, sample_weight=np.linspace(1, 2, 600))
        assert fitted.n_rows_searched_ == 120 and len(fitted.best_estimator_.X_fit_) == 600


@pytest.mark.parametrize("solver", [jk.CG(rank=200), jk.Nystrom(200)])
def test_gradient_memory_is_far_below_the_matrix(solver, x64):
    rows = jax.ShapeDtypeStruct((50_000, 3), np.float64)
    slope = jax.jit(jax.grad(lambda model, X: model.fit(X, X[:, 0]).predict(X[:1000]).sum()))
    assert slope.lower(ridge(solver), rows).compile().memory_analysis().temp_size_in_bytes < 2e8


def test_unfinished_cg_is_no_loss_or_variance():
    solver = jk.CG(max_steps=2)
    with pytest.warns(jk.ConvergenceWarning), pytest.raises(jk.SolveError):
        jk.cv_loss(ridge(solver), X, Y, 2)
    with pytest.warns(jk.ConvergenceWarning), pytest.raises(jk.SolveError, match="CG did not"):
        jk.GaussianProcess(jk.RBF(), 0.1, solver=solver).fit(X, Y).variance(Z)


def test_unfinished_cg_is_no_gradient(x64):
    """The targets are zero, so the fit needs no step, and only its derivative runs out of them."""
    slope = jax.grad(lambda y: ridge(jk.CG(max_steps=2), False).fit(X, y).predict(Z).sum())(0 * Y)
    assert np.isnan(slope).all()


def test_cg_needs_only_the_regularised_matrix_to_be_definite():
    dense, free = (jk.Ridge(jk.Sigmoid(2, -1), 100, solver=s).fit(X, Y) for s in (None, jk.CG()))
    assert_allclose(free.coef, dense.coef, atol=1e-8)


def test_tight_clusters_far_apart():
    X = 0.1 * wave(120, 5)[0] + 1000 * (-1) ** np.arange(120)[:, None]
    assert jk.check_psd(jk.RBF(0.01), X).is_psd
    exact, full = (ridge(s, gamma=0.01).fit(X, Y).predict(X) for s in (None, jk.Nystrom(120)))
    assert_allclose(full, exact, atol=1e-3)


def test_subsample_keeps_a_small_validation_set_whole():
    X, y = wave(3000)
    result = jk.tune(ridge(None), X, y, cv=[(np.arange(2950), np.arange(2950, 3000))], max_rows=100)
    assert result.rows == pytest.approx(150, abs=5)


@pytest.mark.parametrize("apart", [0, 300])
def test_cg_steps_in_float32_reach_the_exact_answer(apart, monkeypatch):
    """Between clusters that are far apart, float32 is too rough, and its steps are undone."""
    monkeypatch.setattr("jaxkern.linalg.iterative._MANY_ROWS", 0)
    shifted, y = X + apart * (-1) ** np.arange(120)[:, None], np.c_[1e60 * Y, 0 * Y]
    fitted = ridge(jk.CG(), False, alpha=1e-4).fit(shifted, y)
    residual = (rbf(shifted, shifted, 0.4) + 1e-4 * np.eye(120)) @ fitted.coef - y
    assert fitted.info.ok and np.linalg.norm(residual) <= (1e-8 + 1e-8 * apart) * np.linalg.norm(y)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("heaviest", [1, 300, 1e9])
def test_nystrom_from_a_sample_equals_least_squares(intercept, heaviest, monkeypatch):
    """A sample may miss the few heavy rows, or the only rows on which a target is not zero."""
    monkeypatch.setattr("jaxkern.linalg.subspace._EXTRA_PASSES", 0)
    X, y = wave(32_768)
    y = np.c_[y + 3, 0 * y, 1e3 * np.eye(len(X), 4)]
    weight = np.where(np.arange(len(X)) < 40, heaviest, 1.0)
    fitted = ridge(jk.Nystrom(60), intercept, gamma=1.0).fit(X, y, weight)
    features, centers = rbf(X, fitted.centers, 1.0), fitted.centers
    penalty = np.c_[0.1 * np.linalg.cholesky(rbf(centers, centers, 1.0)).T, np.zeros(60)]
    root = np.sqrt(weight)[:, None]
    design = np.r_[root * np.c_[features, np.full(len(X), intercept)], penalty]
    solution = np.linalg.lstsq(design, np.r_[root * y, np.zeros((60, 6))])[0]
    assert_allclose(
        fitted.predict(X[:99]), features[:99] @ solution[:-1] + solution[-1], 1e-4, 1e-4
    )
