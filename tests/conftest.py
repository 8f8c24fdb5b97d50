import os

import jax
import pytest

from jaxkern.hardware import make_room_for_code

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def room_for_code():
    """Tests that only trace never pass through the package's own check."""
    make_room_for_code()
