"""Data and independent reference computations, in plain NumPy."""

import jax
import numpy as np
from scipy.spatial.distance import cdist


def wave(n, d=3, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + 0.5 * X[:, -1] + noise * rng.normal(size=n)


def rbf(X, Z, gamma):
    return np.exp(-cdist(X * np.sqrt(gamma), Z * np.sqrt(gamma), "sqeuclidean"))


def ridge_predict(X, y, weight, X_new, gamma, alpha, intercept):
    """Solve the normal equations, bordered for the intercept."""
    n, Y = len(X), y.reshape(len(y), -1)
    matrix = np.eye(n + 1)
    matrix[:n, :n] = weight[:, None] * rbf(X, X, gamma) + alpha * np.eye(n)
    if intercept:
        matrix[:n, n], matrix[n] = weight, np.r_[np.ones(n), 0]
    solution = np.linalg.solve(matrix, np.vstack([weight[:, None] * Y, 0 * Y[:1]]))
    return (rbf(X_new, X, gamma) @ solution[:n] + solution[n]).reshape(len(X_new), *y.shape[1:])


def refit_loss(X, y, weight, splits, gamma, alpha, intercept, score_weight=None):
    score_weight = weight if score_weight is None else score_weight
    total = 0
    for train, test in splits:
        found = ridge_predict(X[train], y[train], weight[train], X[test], gamma, alpha, intercept)
        total += score_weight[test] @ ((found - y[test]) ** 2).reshape(len(test), -1).mean(1)
    return total / sum(score_weight[test].sum() for _, test in splits)


def leave_one_out(n):
    return [(np.delete(np.arange(n), i), np.array([i])) for i in range(n)]


def rmse(predicted, actual):
    return np.sqrt(np.mean((predicted - actual) ** 2))


def assert_gradient(function, arguments, rtol=1e-5, step=1e-6):
    """Compare with a central difference along a random direction in each leaf."""
    function, rng = jax.jit(jax.value_and_grad(function)), np.random.default_rng(0)
    leaves, structure = jax.tree.flatten(arguments)
    for index, slope in enumerate(jax.tree.leaves(function(arguments)[1])):
        direction = leaves[index] * rng.normal(size=np.shape(slope))
        ahead, behind = (
            function(structure.unflatten([*leaves[:index], moved, *leaves[index + 1 :]]))[0]
            for moved in (leaves[index] + step * direction, leaves[index] - step * direction)
        )
        difference = (ahead - behind) / (2 * step)
        np.testing.assert_allclose(np.sum(slope * direction), difference, rtol, 1e-9)


def blobs(n, classes=2, d=3, spread=1.0, seed=0):
    """Overlapping classes around fixed centres."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(classes, d))
    labels = rng.permutation(n) % classes
    return centres[labels] + spread * rng.normal(size=(n, d)), labels


def violation(K, a, linear, low, high, epsilon=0.0):
    """LIBSVM's stopping measure, for signed dual variables that must be feasible."""
    assert (a >= low).all() and (a <= high).all()
    f = linear - K @ a
    up, down = f - epsilon * np.where(a >= 0, 1, -1), f - epsilon * np.where(a > 0, 1, -1)
    return up[a < high].max() - down[a > low].min()


def all_duals(support, coef, n):
    a = np.zeros(n)
    a[support] = np.ravel(coef)
    return a


def shared_letters(words, others):
    return np.array([[len({*word} & {*other}) for other in others] for word in words], float)
