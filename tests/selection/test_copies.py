import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV

from jaxkern import RBF, Ridge, tune
from jaxkern.estimators import SVC, GradientSearchCV, KernelRidge, KernelRidgeClassifier
from jaxkern.selection.copies import find_copies


def table(rows, columns, noise, seed):
    """Binary features, and a noisy level that is unrelated from one setting to the next."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, (rows, columns)).astype(float)
    level = np.random.default_rng(0).normal(size=2**columns)[np.int64(X @ 2 ** np.arange(columns))]
    return X, level + noise * rng.normal(size=rows)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("columns", [3, 6, 9])
@pytest.mark.parametrize("noise", [0, 0.05, 1])
def test_rows_of_a_discrete_table_are_independent(columns, noise, seed):
    X, level = table(600, columns, noise, seed)
    redundant = np.c_[X, 1 - X] if noise == 1 else X
    for y in (level > 0, np.round(level), level):
        assert_array_equal(find_copies(redundant, y), np.arange(600))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("times", [2, 3])
def test_a_discrete_table_that_is_present_several_times(times, seed):
    X, level = table(300, 8, 1, seed)
    copies = find_copies(np.tile(X, (times, 1)), np.tile(level > 0, times))
    assert (np.unique(copies, return_counts=True)[1] == times).all()


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_are_drawn_again(seed):
    rng = np.random.default_rng(seed)
    drawn, (X, level) = np.r_[:300, rng.integers(300, size=100)], table(300, 7, 1, seed)
    for rows, y in [
        (rng.normal(size=(300, 1)), level > 0),
        (rng.integers(0, 2, (300, 30)), level > 0),
        (X, level),
    ]:
        assert_array_equal(find_copies(rows[drawn], y[drawn]), drawn)


@pytest.mark.parametrize(("rows", "times"), [(50, 10), (11, 2)])
def test_a_small_file_that_is_present_many_times(rows, times):
    X, y = np.split(np.random.default_rng(0).normal(size=(rows, 6)), [5], axis=1)
    found = find_copies(np.tile(X, (times, 1)), np.tile(y, (times, 1)))
    assert_array_equal(found, np.tile(np.arange(rows), times))


@pytest.mark.parametrize("seed", range(4))
def test_draws_from_a_few_discrete_profiles(seed):
    rng = np.random.default_rng(seed)
    drawn, (X, level) = rng.integers(100, size=600), table(100, 12, 0, seed)
    y = (level > 0)[drawn] ^ (rng.random(600) < 0.02)
    assert_array_equal(find_copies(X[drawn], y), np.arange(600))


def test_continuous_rows_that_are_labelled_several_times():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(150, 5)), (3, 1)), np.tile(rng.random(150) < 0.5, 3)
    y[300:375] ^= True
    assert 0.4 < GradientSearchCV(KernelRidgeClassifier()).fit(X, y).best_score_ < 0.62
    assert tune(Ridge(RBF(), fit_intercept=True), X, y).loss > 0.9 * y.var()


@pytest.mark.parametrize(
    ("estimator", "name"),
    [(KernelRidgeClassifier(), "alpha"), (SVC(), "C"), (KernelRidge(kernel="rbf"), "alpha")],
)
def test_search_on_a_discrete_table_matches_a_grid(estimator, name):
    (X, y), (X_test, y_test) = (table(rows, 6, 0.7, rows) for rows in (480, 4000))
    y, y_test = 1 * (y > 0), 1 * (y_test > 0)
    grid = GridSearchCV(estimator, {name: [0.1, 1, 10], "gamma": [0.1, 1, 10]}).fit(X, y)
    found = GradientSearchCV(estimator).fit(X, y).score(X_test, y_test)
    assert found > grid.score(X_test, y_test) - 0.02
