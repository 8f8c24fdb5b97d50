"""Fitting and predicting with SVMs, beside LIBSVM and oneDAL."""

import functools

import numpy as np
from sklearn import svm
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, scale

from experiments.benchmarks.measure import Table, best_of_some, fresh, warm
from jaxkern import estimators


def peers(name, **params):
    import sklearnex.svm

    modules = {"LIBSVM": svm, "oneDAL": sklearnex.svm}
    return {
        peer: getattr(module, name)(cache_size=2000, **params)
        for peer, module in modules.items()
        if hasattr(module, name)
    }


def _race(name, X, y, **params):
    """Our fit and its time, and each peer's."""
    ours = warm(getattr(estimators, name)(**params).fit, X, y, budget=0.5)
    return ours, {key: best_of_some(peer.fit, X, y) for key, peer in peers(name, **params).items()}


def _duals(model, y):
    """For each dual of a fitted model: its rows, variables, linear term, and box over C."""
    if not hasattr(model, "classes_"):
        a = np.zeros(len(y))
        a[model.support_] = model.dual_coef_[0]
        yield np.arange(len(y)), a, y, -1, 1
        return
    coef = np.zeros((len(model.classes_) - 1, len(y)))
    coef[:, model.support_] = np.abs(model.dual_coef_)
    for i, j in zip(*np.triu_indices(len(model.classes_), 1), strict=True):
        rows = np.flatnonzero(np.isin(y, model.classes_[[i, j]]))
        sign = np.where(y[rows] == model.classes_[i], 1, -1)
        a = np.where(sign > 0, coef[j - 1, rows], -coef[i, rows])
        yield rows, a, sign, np.minimum(sign, 0), np.maximum(sign, 0)


def _audit(model, X, y):
    """The largest violation and the summed dual objective, recomputed in NumPy."""
    gamma = 1 / (X.shape[1] * X.var()) if model.gamma == "scale" else model.gamma
    epsilon, worst, total = getattr(model, "epsilon", 0), 0, 0
    for rows, a, linear, low, high in _duals(model, y):
        blocks, centres = np.array_split(rows, len(rows) // 500 + 1), X[rows[a != 0]]
        f = linear - np.concatenate([rbf_kernel(X[b], centres, gamma) @ a[a != 0] for b in blocks])
        up, down = f - epsilon * np.where(a >= 0, 1, -1), f - epsilon * np.where(a > 0, 1, -1)
        worst = max(worst, up[a < model.C * high].max() - down[a > model.C * low].min())
        total += a @ (linear + f) / 2 - epsilon * np.abs(a).sum()
    return worst, total


def rbf_fits(library, name, tuned=False):
    """At C=10 with gamma="scale", or at the best point of a grid, on up to 20,000 rows."""
    table = Table(
        *("set", "rows", "ours s", "LIBSVM s", "oneDAL s", "fit ×", "predict ×"),
        *("gap", "objective gain", "differing" if name == "SVC" else "largest difference"),
    )
    for key, raw in library.splits(classes=name == "SVC", most=20_000):
        X, y, X_test, _ = raw.standardised()
        params = _best_of_grid(name, X, y) if tuned else {"C": 10}
        (seconds, ours), theirs = _race(name, X, y, **params)
        predict_seconds, found = warm(ours.predict, X_test, budget=0.2)
        predictions = {k: best_of_some(fit.predict, X_test) for k, (_, fit) in theirs.items()}
        (gap, objective), (_, reference) = _audit(ours, X, y), _audit(theirs["LIBSVM"][1], X, y)
        expected = predictions["LIBSVM"][1]
        differs = int((found != expected).sum()) if name == "SVC" else abs(found - expected).max()
        times = [peer_seconds for peer_seconds, _ in theirs.values()]
        ratios = min(times) / seconds, min(s for s, _ in predictions.values()) / predict_seconds
        ratios = ratios if len(y) >= 3000 else (None, None)
        accuracy = f"{gap:.1e}", f"{objective / reference - 1:.0e}", differs
        table.add(key, len(y), seconds, *times, *ratios, *accuracy)
    table.add_means()


def _best_of_grid(name, X, y):
    """The best point of the 5 × 5 grid, on a hold-out of at most 4,000 rows."""
    X, y, cut = X[:4000], y[:4000], min(len(y), 4000) * 3 // 4
    points = [{"C": C, "gamma": g} for C in np.logspace(-1, 3, 5) for g in np.logspace(-4, 0, 5)]
    fits = (getattr(estimators, name)(**point).fit(X[:cut], y[:cut]) for point in points)
    return points[np.argmax([fit.score(X[cut:], y[cut:]) for fit in fits])]


def _generated(rows):
    X, y = make_classification(rows, n_informative=10, flip_y=0.05, random_state=rows)
    return scale(X), y


def _text(rows):
    """Sixty words a document, with Zipf's frequencies, of which a few depend on the class."""
    rng, y = np.random.default_rng(0), np.arange(rows) % 2
    words = rng.zipf(1.2, (rows, 60)) % 50_000
    words[:, :6] += 7 * y[:, None]
    counts = OneHotEncoder(categories=[np.arange(50_007)]).fit_transform(words.reshape(-1, 1))
    documents = OneHotEncoder().fit_transform(np.repeat(np.arange(rows), 60)[:, None])
    return TfidfTransformer().fit_transform(documents.T @ counts), y


def other_fits(library):
    table, dense, text = Table("work", "ours s", "best peer s", "×"), _generated(4000), _text(4000)
    cases = [("SVC", {"kernel": "linear", "C": C}, dense) for C in (0.1, 1, 10)]
    cases += [("SVC", {"kernel": k, "C": C}, dense) for k in ("poly", "rbf") for C in (0.1, 1000)]
    cases += [("OneClassSVM", {"nu": nu}, dense) for nu in (0.05, 0.5)]
    cases += [("SVC", {"kernel": kernel}, text) for kernel in ("linear", "rbf")]
    for name, params, data in cases:
        (seconds, _), theirs = _race(name, *data, **params)
        best = min(peer_seconds for peer_seconds, _ in theirs.values())
        settings = ", ".join(f"{key}={value}" for key, value in params.items())
        table.add(
            f"`{name}({settings})`{', sparse' * (data is text)}", seconds, best, best / seconds
        )


def first_fits(library):
    table = Table("rows × 20", "warm s", "first call s", "MB")
    for rows in (4000, 100_000):
        first, peak = fresh(estimators.SVC(C=10).fit, *_generated(rows))
        table.add(rows, warm(estimators.SVC(C=10).fit, *_generated(rows))[0], first, peak / 1e6)


def published(library):
    """The accuracies on svmguide1 in "A Practical Guide to Support Vector Classification"."""
    if "svmguide1" not in library.sets:
        print("This table needs svmguide1, in the folder given to --data.")
        return
    table, (raw, y) = Table("setting", "published %", "ours %"), library.sets["svmguide1"]
    scaled = MinMaxScaler((-1, 1)).fit(raw[:3089]).transform(raw)
    for setting, X, C, gamma, expected in [
        ("raw, C=1, γ=1/d", raw, 1, "auto", "66.925"),
        ("scaled, C=1, γ=1/d", scaled, 1, "auto", "96.150"),
        ("scaled, C=2, γ=2", scaled, 2, 2, "96.875"),
    ]:
        fitted = estimators.SVC(C=C, gamma=gamma).fit(X[:3089], y[:3089])
        table.add(setting, expected, f"{100 * fitted.score(X[3089:], y[3089:]):.3f}")


TABLES = {
    "svm-published": published,
    "svc-fit": functools.partial(rbf_fits, name="SVC"),
    "svc-fit-tuned": functools.partial(rbf_fits, name="SVC", tuned=True),
    "svr-fit": functools.partial(rbf_fits, name="SVR"),
    "svr-fit-tuned": functools.partial(rbf_fits, name="SVR", tuned=True),
    "svm-other": other_fits,
    "svm-first-call": first_fits,
}
