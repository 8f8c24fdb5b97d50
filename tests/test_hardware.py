import sys

import jax
import pytest
from jax.extend.backend import get_backend

import jaxkern as jk
from jaxkern.runtime import hardware
from tests.oracles import wave


def test_size_classes_are_stable_and_tight():
    for rows in range(1, 20_000, 7):
        size, blocks = hardware.size_class(rows), hardware.dual_blocks(rows)
        assert rows <= size <= max(1.15 * rows + 32, 128)
        assert hardware.tiling(size) == hardware.tiling(rows)
        assert hardware.dual_blocks(blocks.rows) == blocks
        assert blocks.rows >= rows and not any(blocks.rows % part for part in blocks)


@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() != "cpu", reason="Linux CPU")
def test_compiled_code_is_dropped_near_the_mapping_limit(monkeypatch):
    monkeypatch.setattr(hardware, "_MOST_MAPPINGS", 0)
    counts = []
    for rows in range(2, 32):
        jk.RBF().diag(wave(rows)[0])
        counts.append(len(get_backend().live_executables()))
    assert counts[-1] <= counts[0] + 10
