"""Timing, memory and tables."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy.stats import gmean


def once(function, *arguments):
    """Seconds for one call, and its result."""
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def warm(function, *arguments, budget=1.5):
    """The fastest of the calls that fit in a time budget, after one that is not counted."""
    function(*arguments)
    runs = [once(function, *arguments)]
    while sum(seconds for seconds, _ in runs) < budget and len(runs) < 20:
        runs.append(once(function, *arguments))
    return min(seconds for seconds, _ in runs), runs[-1][1]


def best_of_some(function, *arguments):
    """For a peer, which compiles nothing: one call if that is slow, and otherwise as `warm`."""
    seconds, result = once(function, *arguments)
    return (seconds, result) if seconds > 0.5 else warm(function, *arguments, budget=0.6)


def measured(function, *arguments):
    """Seconds for a call in a new process, the bytes it adds to the peak (on Linux), its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_call, function, arguments).result()


def fresh(function, *arguments):
    """As `measured`, without sending the result back."""
    return measured(_discarding, function, *arguments)[:2]


def _discarding(function, *arguments):
    function(*arguments)


def _first_call(function, arguments):
    before = resident()
    seconds, result = once(function, *arguments)
    return seconds, resident("VmHWM") - before, result


def resident(field="VmRSS"):
    # `getrusage` would report the parent's peak, which a child inherits.
    if not (status := Path("/proc/self/status")).exists():
        return np.nan
    return 1024 * int(status.read_text().split(f"{field}:")[1].split()[0])


class Table:
    """Prints each row as it comes. Columns that end in × or in "ratio" can be averaged."""

    def __init__(self, *columns):
        self.columns, self.rows = columns, []
        self._print(columns)
        self._print(["---"] * len(columns))

    def add(self, *row):
        self.rows.append(row)
        self._print(row)

    def add_means(self):
        means = [
            gmean([value for value in values if value is not None])
            if name.endswith(("×", "ratio")) and any(values)
            else None
            for name, values in zip(self.columns, zip(*self.rows, strict=True), strict=False)
        ]
        self._print(["**geometric mean**", *means[1:]])

    @staticmethod
    def _print(cells):
        print("|", " | ".join(map(_format, cells)), "|", flush=True)


def _format(cell):
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:#.3g}"
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)
