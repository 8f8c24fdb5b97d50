import sys

import jax
import pytest
from jax.extend.backend import get_backend

import jaxkern as jk
from jaxkern.runtime import dispatch, hardware
from tests.oracles import wave


def test_size_classes_are_stable_and_tight():
    for rows in range(1, 20_000, 7):
        size, blocks = hardware.size_class(rows), hardware.dual_blocks(rows)
        assert rows <= size <= max(1.15 * rows + 32, 128)
        assert hardware.tiling(size) == hardware.tiling(rows)
        assert hardware.dual_blocks(blocks.rows) == blocks
        assert blocks.rows >= rows and not any(blocks.rows % part for part in blocks)


@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() != "cpu", reason="Linux CPU")
def test_our_own_code_is_dropped_near_the_mapping_limit(monkeypatch, compilations):
    monkeypatch.setattr(dispatch, "_MOST_MAPPINGS", 0)
    theirs, counts = jax.jit(lambda x: x + 1), []
    theirs(1.0)
    for columns in range(1, 31):
        jk.RBF().diag(wave(5, columns + 2)[0])
        counts.append(len(get_backend().live_executables()))
    assert counts[-1] <= counts[0] + 10
    compilations.clear()
    assert float(theirs(1.0)) == 2 and not compilations
