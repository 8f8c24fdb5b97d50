"""A valid kernel's Gram matrix has no negative eigenvalue. Some plausible similarities fail."""

import jax.numpy as jnp
from sklearn.datasets import make_blobs

import jaxkern as jk
from experiments.lessons import panels, run


class NegativeDistance(jk.Kernel):
    def pair(self, x, z):
        return -jnp.sum((x - z) ** 2)


def lesson(small):
    X, y = make_blobs(45, centers=[(-1, -0.5), (1, -0.5), (0, 1)], cluster_std=0.4, random_state=0)
    kernels = {
        "linear": jk.Linear(),
        "cubic": jk.Polynomial(3, gamma=0.2),
        "RBF": jk.RBF(),
        "−‖x − z‖²": NegativeDistance(),
        "tanh(2 x·z − 1)": jk.Sigmoid(2, -1),
    }
    figure, axes = panels(2, len(kernels), (3.2, 2.7))
    for (name, kernel), (top, bottom) in zip(kernels.items(), axes.T, strict=True):
        print(f"{name}: {jk.check_psd(kernel, X)}")
        jk.plot.gram(kernel, X, y, ax=top).set_title(name)
        jk.plot.spectrum(kernel, X, ax=bottom)
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
