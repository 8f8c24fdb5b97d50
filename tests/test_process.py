"""How jaxkern lives in its process: forks, limits, threads and Ctrl-C."""

import os
import subprocess
import sys
import threading
import types

import pytest

from jaxkern.runtime import hardware
from jaxkern.runtime.threads import map_threads


def run(program):
    done = subprocess.run([sys.executable, "-c", program], timeout=120, capture_output=True)
    return done.returncode, done.stdout.decode().split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
def test_a_forked_child_answers_or_names_spawn():
    program = """
import os, jax, numpy as np, jaxkern as jk
from jaxkern import estimators
X = np.random.default_rng(0).normal(size=(20, 2))
def in_a_child(action):
    if not os.fork():
        try:
            action()
            print("answered", flush=True)
        except RuntimeError as error:
            print("spawn" in str(error), flush=True)
        os._exit(0)
    os.wait()
in_a_child(lambda: jk.RBF()(X))
core, model = jk.Ridge(jk.RBF()).fit(X, X[:, 0]), estimators.SVR().fit(X, X[:, 0])
for action in (core.predict, jax.jit(core.predict), model.predict, estimators.KernelPCA().fit):
    in_a_child(lambda: action(X))
"""
    assert run(program) == (0, ["answered", *["True"] * 4])


def test_limits_of_a_container(monkeypatch):
    monkeypatch.setattr("proclimits.get_memory_budget", lambda: types.SimpleNamespace(limit=3e9))
    monkeypatch.setattr("proclimits.get_cpu_limit", lambda: 0.5)
    assert hardware._host_memory.__wrapped__() == 3e9
    assert hardware.core_count.__wrapped__() == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It sets the affinity.")
def test_threads_follow_the_affinity():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from jaxkern.runtime.hardware import core_count
print(core_count())
"""
    assert run(program) == (0, ["1"])


def test_an_error_ends_the_other_workers():
    stop, begun, before = threading.Event(), [], set(threading.enumerate())

    def work(item):
        begun.append(item)
        return 1 / 0 if item == 1 else stop.wait()

    with pytest.raises(ZeroDivisionError):
        map_threads(work, range(10_000), stop)
    assert len(begun) < 10_000 and set(threading.enumerate()) <= before


def test_a_stuck_worker_does_not_keep_the_process_alive():
    program = """
import threading, jaxkern.runtime.threads as threads
threads._PATIENCE_AT_EXIT = 0.1
threads.map_threads(lambda item: 1 / 0 if item else threading.Event().wait(), range(2))
"""
    assert run(program) == (1, [])
