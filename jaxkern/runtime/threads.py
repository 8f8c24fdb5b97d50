"""Worker threads, which cannot keep a process alive after an error or Ctrl-C."""

import atexit
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from typing import Any, TypeVar

import jax
import numpy as np

from jaxkern.runtime.hardware import core_count

S = TypeVar("S")
T = TypeVar("T")

# Seconds to wait for workers to leave their compiled calls: after an error, and before Python ends.
_PATIENCE, _PATIENCE_AT_EXIT = 1.0, 10.0
_NAME = "jaxkern worker"


@contextlib.contextmanager
def in_background(
    function: Callable[[S], T],
    items: Sequence[S],
    workers: int,
    stop: threading.Event | None = None,
) -> Iterator[list[Future[T]]]:
    """The function of each item, with x64 on. Items not begun by the end of the block are dropped.

    Args:
        stop: Set at the end of the block, for a function that can end early.
    """
    device, is_over = jax.default_device.value, stop or threading.Event()
    errors: Any = np.geterr()
    futures: list[Future[T]] = [Future() for _ in items]
    waiting: queue.SimpleQueue[tuple[S, Future[T]]] = queue.SimpleQueue()
    for task in zip(items, futures, strict=True):
        waiting.put(task)

    def work() -> None:
        with (
            jax.enable_x64(True),
            jax.default_device(device),
            np.errstate(**errors),
            contextlib.suppress(queue.Empty),
        ):
            while not is_over.is_set():
                item, future = waiting.get_nowait()
                try:
                    future.set_result(function(item))
                except BaseException as error:  # Its future raises it again.
                    future.set_exception(error)

    # Python waits for the threads of `concurrent.futures` before it ends, however long they take.
    threads = [threading.Thread(target=work, name=_NAME, daemon=True) for _ in items[:workers]]
    try:
        for thread in threads:
            thread.start()
        yield futures
    finally:
        is_over.set()
        _join(threads, _PATIENCE)


def map_threads(
    function: Callable[[S], T], items: Sequence[S], stop: threading.Event | None = None
) -> list[T]:
    """The function of each item, on every core. The first error ends it, and sets `stop`."""
    # A mesh belongs to this thread, and its devices must all work on the same item.
    is_worker = threading.current_thread().name == _NAME  # The cores are busy already.
    if len(items) == 1 or is_worker or not jax.sharding.get_abstract_mesh().empty:
        return list(map(function, items))
    # The spare thread keeps the cores busy while another holds the interpreter.
    with in_background(function, items, core_count() + 1, stop) as futures:
        for future in as_completed(futures):
            future.result()
    return [future.result() for future in futures]


def _join(threads: list[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))


@atexit.register
def _wait_for_workers() -> None:
    """One that returned from XLA while Python was ending would abort the process."""
    _join([thread for thread in threading.enumerate() if thread.name == _NAME], _PATIENCE_AT_EXIT)
