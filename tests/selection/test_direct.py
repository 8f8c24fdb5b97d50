"""The search without derivatives, on functions whose maximum is known."""

import itertools

import numpy as np
import pytest

from jaxkern.selection import direct
from jaxkern.selection.direct import Estimate, maximise, steps_between

DECADES = [10.0**power for power in range(-3, 4)]


def scored(function, axes=(DECADES, DECADES), known=(), noise=0.0, **options):
    """The score of each point that was asked for, of a function of their logarithms."""
    found = {}

    def estimate(values):
        return Estimate(function(*np.log10(values)), noise)

    def score(values):
        assert tuple(values) not in found
        found[tuple(values)] = estimate(values).score
        return estimate(values)

    maximise(score, axes, [(values, estimate(values)) for values in known], **options)
    return found


def bowl(*at):
    return -np.sum((np.array(at) - 1.25) ** 2)


def test_climbs_from_a_known_point_and_refines_between_the_lattices():
    found = scored(bowl, known=[(0.02, 0.3)])
    assert max(found.values()) == pytest.approx(0) and len(found) < 49


@pytest.mark.parametrize("plateau", [0.0, np.nan])
def test_crosses_ties_and_failures(plateau):
    found = scored(lambda a, b: 1.0 if min(a, b) == 3 else plateau, known=[(0.002, 0.002)])
    assert found[1e3, 1e3] == 1


@pytest.mark.parametrize(("noise", "crosses"), [(0.01, False), (0.1, True)])
def test_crosses_a_dip_only_if_noise_could_explain_it(noise, crosses):
    found = scored(lambda a: {-3: 1.0, 3: 1.1}.get(a, 0.9), [DECADES], [(1e-3,)], noise, budget=50)
    assert ((1e3,) in found) == crosses


def test_tries_the_corners_if_it_has_no_limit():
    found = scored(lambda a, b: 1.0 if a == b == -3 else bowl(a, b), known=[(10, 10)])
    assert found[1e-3, 1e-3] == 1 and len(found) < 30


def test_keeps_to_its_budget_and_its_box():
    assert len(scored(bowl, budget=5.5)) == 5
    found = scored(lambda a, b: a - b, is_exhaustive=True)
    assert set(itertools.product(DECADES, DECADES)) <= set(found)
    assert np.min([*found]) == 1e-3 and np.max([*found]) == 1e3


def test_a_large_lattice_is_thinned():
    found = scored(bowl, [np.logspace(-3, 3, 25).tolist()] * 4)
    assert max(found.values()) == pytest.approx(0) and len(found) < 2 * direct._MOST_POINTS


def test_an_axis_through_zero_is_linear():
    seen = []
    maximise(lambda at: seen.append(*at) or Estimate(-abs(at[0] + 0.25)), [steps_between(-2, 2)])
    assert -0.25 in seen
