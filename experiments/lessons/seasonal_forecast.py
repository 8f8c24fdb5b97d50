"""A sum of kernels is a sum of functions, so a forecast splits into trend, season and weather."""

import numpy as np

import jaxkern as jk
from experiments.lessons import panels, run

YEARS, KNOWN_YEARS = 13, 10


def monthly_series():
    """The time in years, the true parts, and their noisy sum."""
    rng, years = np.random.default_rng(0), np.arange(12 * YEARS) / 12
    bumps = np.exp(-(((years[:, None] - years[None]) / 0.3) ** 2))
    parts = {
        "trend": 0.5 * years + 0.03 * years**2,
        "season": 1.5 * np.sin(2 * np.pi * years) + 0.7 * np.cos(4 * np.pi * years),
        "weather": 0.15 * bumps @ rng.normal(size=len(years)),
    }
    return years, parts, 20 + sum(parts.values()) + 0.15 * rng.normal(size=len(years))


def band(ax, years, mean, variance):
    margin = 1.96 * variance**0.5
    ax.plot(years, mean, color=jk.plot.COLOURS[0], label="posterior mean")
    ax.fill_between(years, mean - margin, mean + margin, color=jk.plot.COLOURS[0], alpha=0.2, lw=0)
    ax.axvline(KNOWN_YEARS, color="grey", linewidth=0.8)


def lesson(small):
    years, truths, y = monthly_series()
    is_known = years < KNOWN_YEARS
    terms = {
        "trend": jk.Polynomial(2),
        "season": 1.0 * jk.Periodic(period=1.0),
        "weather": 0.1 * jk.Matern(2.5),
    }
    model = jk.GaussianProcess(sum(terms.values()))
    fitted = jk.tune(model, years[is_known], y[is_known], fixed=["period"]).fitted

    figure, (top, *axes) = panels(4, 1, (9, 2), sharex=True)
    mean, variance = fitted.predict(years), fitted.variance(years, noise=True)
    errors = (y - mean)[~is_known]
    covered = np.mean(errors**2 < 1.96**2 * variance[~is_known])
    print(f"forecast: RMSE {np.mean(errors**2) ** 0.5:.2f}, and the 95% band covers {covered:.0%}")
    band(top, years, mean, variance)
    top.plot(years, y, ".", color="black", markersize=3)
    top.set(ylabel="series", title="Ten years of data, and a forecast of three")

    for (name, term), ax in zip(terms.items(), axes, strict=True):
        part = fitted.predict(years, kernel=term)
        # A constant can move from any part to another, which also widens their bands.
        truth = truths[name] + np.mean((part - truths[name])[is_known])
        print(f"{name}: RMSE {np.mean((part - truth)[is_known] ** 2) ** 0.5:.2f} on known years")
        band(ax, years, part, fitted.variance(years, kernel=term))
        ax.plot(years, truth, "--", color=jk.plot.COLOURS[1], label="truth, up to a constant")
        ax.set_ylabel(name)
    axes[0].legend(fontsize="small")
    axes[-1].set_xlabel("years")
    return figure


if __name__ == "__main__":
    run(lesson, __file__)
