import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxkern as jk
from jaxkern import estimators, plot
from tests.oracles import blobs, rbf, rmse, wave

X, LABELS = blobs(60, d=2)
FRAME = pd.DataFrame(X, columns=["age", "dose"])
LINE, Y = wave(30, 1)


@pytest.fixture(autouse=True)
def no_showing(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("A plot called show."))
    yield
    plt.close("all")


def drawn(ax, label):
    return next(artist for artist in ax.get_children() if artist.get_label() == label)


def test_profile_of_kernels_fits_and_estimators():
    subjects = [jk.RBF(2), jk.Ridge(jk.RBF(2)).fit(LINE, Y), estimators.SVR(gamma=2)]
    given = plt.subplots()[1]
    assert plot.kernel_profile(dict(zip("abc", subjects, strict=True)), 1, ax=given) is given
    for label in "abc":
        x, values = drawn(given, label).get_data()
        assert_allclose(values, np.exp(-2 * (x - 1) ** 2))


def test_mapped_kernels_keep_their_map():
    kernel = jk.Periodic(period=3).on(0)
    assert_allclose(plot.gram(jk.Ridge(kernel), X).images[0].get_array(), kernel(X))


def test_gram_is_sorted_by_class():
    ordered = np.r_[X[LABELS == 0], X[LABELS == 1]]
    assert_allclose(plot.gram(jk.RBF(), X, LABELS).images[0].get_array(), rbf(ordered, ordered, 1))


def test_spectrum_gives_the_verdict():
    assert plot.spectrum(estimators.SVC().fit(X, LABELS), X).get_title() == "PSD"
    assert plot.spectrum(jk.Sigmoid(2, -1), X).get_title().startswith("not PSD")


@pytest.mark.parametrize("classes", [2, 3])
def test_rings_are_on_the_support_vectors(classes):
    labels = blobs(60, classes)[1]
    core = jk.SVMClassifier(jk.RBF()).fit(X, labels)
    pipeline = make_pipeline(StandardScaler(), estimators.SVC()).fit(FRAME, labels.astype(str))
    for fit, y, support in [
        (core, labels, core.support),
        (pipeline, labels.astype(str), pipeline[-1].support_),
    ]:
        ax = plot.decision_boundary(fit, FRAME, y)
        assert_allclose(drawn(ax, "support vector").get_offsets(), X[np.sort(support)])
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("age", "dose")


@pytest.mark.parametrize(
    "model",
    [
        jk.GaussianProcess(jk.RBF(), 0.1),
        estimators.GaussianProcessRegressor(kernels.RBF(), alpha=0.1, optimizer=None),
        estimators.KernelRidge(kernel="rbf"),
    ],
)
def test_bumps_add_up_to_the_fit(model):
    ax = plot.regression(model.fit(LINE, Y), LINE, Y, bumps=True)
    *bumps, fit = (line.get_ydata() for line in ax.lines)
    assert_allclose(np.sum(bumps, 0), fit, atol=1e-10)
    assert ("±2 deviations" in ax.get_legend_handles_labels()[1]) == ("Process" in repr(model))


def test_search_plots():
    pipeline = make_pipeline(StandardScaler(), estimators.KernelRidge(kernel="rbf"))
    y = np.sin(2 * X[:, 1])
    for search in (
        jk.tune(jk.Ridge(jk.RBF()), X, y),
        estimators.GradientSearchCV(pipeline).fit(X, y),
    ):
        rows = pd.DataFrame(getattr(search, "history", None) or search.history_)
        best = rows.loc[rows.loss.idxmin(), ["kernel__gamma", "alpha"]]
        assert_allclose(drawn(plot.cv_surface(search, X, y), "search").get_xydata()[-1], best)
        assert_allclose(drawn(plot.history(search), "60 rows").get_ydata(), rows.loss)


def test_relevance_names_the_features():
    ax = plot.relevance(estimators.KernelRidgeCV().fit(FRAME, np.sin(2 * X[:, 0])))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["dose", "age"]
    with pytest.raises(ValueError, match="ard=True"):
        plot.relevance(jk.RBF())


@pytest.mark.parametrize(
    "kind", [estimators.KernelRidge, estimators.SVC, estimators.KernelRidgeClassifier]
)
def test_validation_curve_equals_refits(kind):
    model, y = kind(kernel="rbf", gamma=3), blobs(60, 3)[1]
    folds = [(np.arange(30), np.arange(30, 60)), (np.arange(30, 60), np.arange(30))]
    ax = plot.validation_curve(model, X, y, [3], cv=folds)
    error = rmse if kind is estimators.KernelRidge else lambda found, y: np.mean(found != y)
    assert_allclose(drawn(ax, "training").get_ydata(), error(model.fit(X, y).predict(X), y))
    assert_allclose(
        drawn(ax, "held out").get_ydata(), error(cross_val_predict(model, X, y, cv=folds), y)
    )
