import os

import jax
import pytest

from jaxkern.hardware import make_room_for_code

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(scope="session", autouse=True)
def compiled_code_on_disk(tmp_path_factory):
    """Most of a run is compilation. This outlasts `room_for_code`."""
    for name, value in [
        ("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled"))),
        ("jax_persistent_cache_min_compile_time_secs", 0.05),
    ]:
        jax.config.update(name, value)


@pytest.fixture(scope="module")
def unoptimised():
    """For tiny problems in many shapes, which then compile in three quarters of the time."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def room_for_code():
    """Tests that only trace never pass through the package's own check."""
    make_room_for_code()
