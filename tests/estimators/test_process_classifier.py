import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import gaussian_process as theirs
from sklearn.gaussian_process import kernels
from sklearn.model_selection import cross_val_score

import jaxkern as jk
from jaxkern.estimators import GaussianProcessClassifier, GradientSearchCV
from tests.oracles import blobs

X, LABELS = blobs(45, 3, spread=0.7)
NAMES = np.array(["ant", "bee", "cat"])[LABELS]
Z = X[:9] + 0.3

pytestmark = pytest.mark.filterwarnings("ignore:The optimal value found")


@pytest.mark.parametrize(
    "kernel",
    [
        2.0 * kernels.RBF([1, 2, 3]) + kernels.WhiteKernel(0.3),
        kernels.DotProduct() ** 2,
    ],
    ids=["noisy", "quadratic"],
)
def test_fixed_kernel_equals_scikit_learns(kernel):
    ours, peer = (
        kind(kernel, optimizer=None).fit(X, NAMES == "bee")
        for kind in (GaussianProcessClassifier, theirs.GaussianProcessClassifier)
    )
    assert_allclose(ours.latent_mean_and_variance(Z), peer.latent_mean_and_variance(Z), atol=1e-6)
    assert_array_equal(ours.predict(Z), peer.predict(Z), strict=True)
    found, expected = (one.log_marginal_likelihood(kernel.theta, True) for one in (ours, peer))
    assert_allclose(np.hstack(found), np.hstack(expected), atol=1e-6)


@pytest.mark.parametrize("multi_class", ["one_vs_rest", "one_vs_one"])
def test_tuning_is_as_good_as_scikit_learns(multi_class):
    ours, peer = (
        kind(1.0 * kernels.RBF(), multi_class=multi_class).fit(X, NAMES)
        for kind in (GaussianProcessClassifier, theirs.GaussianProcessClassifier)
    )
    assert ours.log_marginal_likelihood_value_ > peer.log_marginal_likelihood_value_ - 1e-6
    assert (ours.predict(X) == peer.predict(X)).mean() > 0.95
    theta = peer.kernel_.theta
    value, gradient = ours.log_marginal_likelihood(theta + 0.5, eval_gradient=True)
    assert value == pytest.approx(peer.log_marginal_likelihood(theta + 0.5), abs=1e-6)
    ahead, behind = (peer.log_marginal_likelihood(theta + 0.5 + step) for step in (1e-4, -1e-4))
    assert gradient.sum() == pytest.approx((ahead - behind) / 2e-4, abs=1e-5)


def test_own_kernel_is_tuned_with_an_amplitude_on_a_frame():
    frame = pd.DataFrame(1e3 * X).rename(columns=str)
    model = GaussianProcessClassifier(jk.RBF()).fit(frame, NAMES)
    assert len(model.fitted_) == len(model.kernel_) == 3
    assert_array_equal(model.classes_[model.predict_proba(frame).argmax(1)], model.predict(frame))
    model.fit(frame, LABELS == 1)
    peer = theirs.GaussianProcessClassifier(1.0 * kernels.RBF()).fit(X, LABELS == 1)
    assert model.log_marginal_likelihood() > peer.log_marginal_likelihood() - 1e-6
    assert_allclose(model.fitted_.predict_proba(frame), model.predict_proba(frame))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame.iloc[:, ::-1])


def test_search_on_the_log_loss_scores_as_refits_do():
    model, options = (
        GaussianProcessClassifier(jk.RBF(), optimizer=None),
        {"cv": 3, "scoring": "neg_log_loss"},
    )
    search = GradientSearchCV(model, {"kernel__gamma": [1e-3, 0.1, 100]}, **options).fit(X, NAMES)
    refits = cross_val_score(search.best_estimator_, X, NAMES, **options)
    assert search.best_score_ == pytest.approx(refits.mean())
    assert 1e-3 < search.best_params_["kernel__gamma"] < 100


def test_bad_input_names_its_cause():
    with pytest.raises(ValueError, match="multi_class must be"):
        GaussianProcessClassifier(multi_class="softmax").fit(X, NAMES)
    with pytest.raises(ValueError, match="only one class"):
        GaussianProcessClassifier().fit(X, NAMES, sample_weight=NAMES == "ant")
    with pytest.raises(ValueError, match="does not support probabilities"):
        GaussianProcessClassifier(multi_class="one_vs_one").fit(X, NAMES).predict_proba(X)
