import functools
import gc
import inspect
import os
import types

import jax
import pytest

from jaxkern.runtime.dispatch import is_short_of_mappings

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
    """The package drops only its own programs, and the tests compile many of theirs."""
    if is_short_of_mappings():
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name)` is a list that grows by the arguments of each call to that function."""

    def watch(owner, name):
        calls, function = [], getattr(owner, name)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def recording(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            calls.append(types.SimpleNamespace(**bound.arguments))
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, recording)
        return calls

    return watch


@pytest.fixture
def compilations():
    """The names of the programs that any thread compiles from now on, with none in memory."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
