"""An RBF kernel looks only nearby, and yet it is a weighted sum of global, polynomial ones."""

import math

import numpy as np

import jaxkern as jk
from experiments.lessons import panels, run


def series(terms, gamma):
    """``exp(-γ‖x - z‖²) = exp(-γ‖x‖²) exp(-γ‖z‖²) Σ (2γ x·z)ⁿ / n!``, cut off after some terms."""
    powers = sum(1 / math.factorial(n) * jk.Polynomial(n, 2 * gamma, 0) for n in range(terms))
    return jk.Warped(jk.Linear(), lambda x: jk.RBF(gamma).pair(x, 0 * x)) * powers


def lesson(small):
    for gamma in (0.5, 5):
        near, far = jk.RBF(gamma)([[0, 0]], [[1, 1], [3, 0]])[0]
        print(f"γ = {gamma}: (0, 0) to (1, 1) is {near:.3f}, and to (3, 0) is {far:.3f}")

    figure, (local, wide, summed) = panels(1, 3)
    jk.plot.kernel_profile(
        {f"RBF, γ = {g}": jk.RBF(g) for g in (0.1, 0.5, 5)}, 1, (-3, 5), ax=local
    )
    kernels = {"linear": jk.Linear(), "quadratic": jk.Polynomial(2), "cubic": jk.Polynomial(3)}
    jk.plot.kernel_profile(kernels, 1, (-3, 1.5), ax=wide)
    partial = {f"degrees 0 to {n - 1}": series(n, 0.5) for n in ([2] if small else [2, 3, 6])}
    jk.plot.kernel_profile(partial | {"RBF, γ = 0.5": jk.RBF(0.5)}, 1, (-3, 5), ax=summed)
    line = np.linspace(-3, 5, 401)
    for name, kernel in partial.items():
        print(
            f"{name}: off by at most {np.abs(kernel(line, [1]) - jk.RBF(0.5)(line, [1])).max():.3f}"
        )
    local.set(title="Local", ylim=(-0.05, 1.35))
    wide.set(title="Global")
    summed.set(title="RBF as a sum of polynomials", ylim=(-0.2, 1.55))
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
