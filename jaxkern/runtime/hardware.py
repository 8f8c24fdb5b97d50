"""Every choice that depends on the platform: block sizes, precision and memory."""

import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import proclimits

_MANY_FEATURES = 300
_LONG_PRODUCT = 2**25
_SMALL_TILE = 128
_FEW_DUALS = 6


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def working_dtype(dtype: Any = None) -> np.dtype:
    """The type that `tune` and the estimators compute in."""
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "tpu" else "float64"
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype!r}.")
    return np.dtype(dtype)


def unbatched(lapack: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, loop over a LAPACK call, since batched ones can hang on a CPU in JAX 0.10."""
    return jax.custom_batching.sequential_vmap(lapack) if on_cpu() else lapack


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Tiling(NamedTuple):
    """How a matrix is cut into square tiles."""

    per_side: int
    width: int


def tiling(rows: int) -> Tiling:
    """Tiles that cover `rows`, and the same tiles for the padded size.

    On a CPU, LAPACK runs on one core and matrix products on all, so tiles are small.
    """
    widest, step = (4096, 32) if not on_cpu() else (256, 32) if rows <= 1536 else (512, 8)
    per_side = math.ceil(rows / widest)
    # Below this width the work is slight beside a call, and not worth a program of its own.
    return Tiling(per_side, max(128, round_up(math.ceil(rows / per_side), step)))


def size_class(rows: int) -> int:
    """The size that `rows` is padded to, so that nearby sizes share compiled code."""
    return math.prod(tiling(rows))


def block_rows(columns: int) -> int:
    """How many kernel rows to hold at once: on a CPU, about what stays in cache."""
    entries = 2**20 if on_cpu() else 2**26
    return max(8, 1 << (max(entries // columns, 1).bit_length() - 1))


def is_wide(features: int) -> bool:
    """Whether looking a kernel value up is much faster than computing it again."""
    return features >= _MANY_FEATURES


def tile_side(rows: int, is_cheap: bool) -> int:
    """The side of the tiles in which the host asks for a kernel matrix.

    Args:
        is_cheap: Whether padding costs so little that a search's stages had better share a program.
    """
    return _SMALL_TILE if rows <= _SMALL_TILE else 256 if rows <= 256 and not is_cheap else 512


def product_shape(rows: int, columns: int, is_slow: bool) -> tuple[int, int]:
    """The block in which the host asks for a kernel product.

    Few rows take more columns. A long product takes large blocks that divide its columns evenly.
    """
    if rows >= 2048 and rows * columns > _LONG_PRODUCT:
        return 1024, round_up(math.ceil(columns / math.ceil(columns / 2048)), 128)
    height = 1 if rows == 1 else tile_side(rows, False)
    if height == 512 and rows <= 4096 and not is_slow:
        return 512, 512  # Padding costs less than a program for each number of columns would.
    return height, min(2048 if height <= 128 else 512, max(128, 1 << (columns - 1).bit_length()))


def stream_rows() -> int:
    """Rows of a stream to take at once: enough for matrix products to run at full speed."""
    return 1024 if on_cpu() else 16384


class DualBlocks(NamedTuple):
    """The shapes that the SVM solver works in.

    Attributes:
        rows: The size class of the problem, which the others divide.
        working_set: How many variables a round improves.
        long_side, short_side: The tile of a kernel product.
    """

    rows: int
    working_set: int
    long_side: int
    short_side: int


def dual_blocks(rows: int, large: bool = False) -> DualBlocks:
    """Loops run only over the rows in use, so these size classes can be coarse.

    Args:
        large: Double the working set, which pays when many variables end up free.
    """
    if not on_cpu():
        rows = max(128, 1 << (rows - 1).bit_length())
        return DualBlocks(rows, min(rows, 1024), min(rows, 65536), min(rows, 512))
    if rows <= 512:
        return DualBlocks(*[64 if rows <= 64 else round_up(rows, 128)] * 4)
    long_side = 512 if rows <= 2048 else 1024 if rows <= 8192 else 2048
    working_set = 256 if rows <= 2048 else (256 if rows <= 6144 else 512) * (1 + large)
    short_side = 128 if rows > 8192 else 64
    return DualBlocks(round_up(rows, long_side), working_set, long_side, short_side)


def host_dual_blocks(rows: int, duals: int, is_slow: bool) -> DualBlocks:
    """The same for a direct call on a CPU, where the duals of a fit share the `rows` of a buffer.

    Each round has a fixed cost on the host. Many small duals share it, and slow kernel values
    outweigh it. Others take few, large rounds. Each class is compiled apart, so there are two.
    """
    if (duals > _FEW_DUALS or is_slow) and rows <= 3072:
        return DualBlocks(32768, 256, 256, 64)
    return DualBlocks(max(32768, 1 << (rows - 1).bit_length()), 1024, 1024, 128)


def memory_limit() -> float:
    """Bytes of memory that this process may use on the default device."""
    if not on_cpu():
        return float((jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf))
    return min(_host_memory(), _address_space())


@functools.cache
def _host_memory() -> float:
    """The machine's, or the share of it that a container or a batch job has."""
    share = proclimits.get_memory_budget()
    return float(share.limit if share else proclimits.get_machine_memory_bytes() or math.inf)


def _address_space() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    return math.inf if cap == resource.RLIM_INFINITY else cap


@functools.cache
def core_count() -> int:
    """The cores that this process may use, by its affinity and by any quota."""
    import joblib  # On first use, since it is slow to import.

    return math.ceil(min(joblib.cpu_count(), proclimits.get_cpu_limit() or math.inf))


def require_own_process() -> None:
    """A fork copies JAX's locks but not its threads, so any computation would wait for ever."""
    if os.getpid() != _first_process():
        raise RuntimeError(
            "jaxkern cannot compute in a process that was forked after it ran. Start workers with "
            'multiprocessing.get_context("spawn"), or use joblib.'
        )


_first_process = functools.cache(os.getpid)


def require_memory(needed: float, work: str, cure: str) -> None:
    """Refuse at once what would end in swapping, or in the process being killed."""
    if needed > (limit := memory_limit()):
        raise MemoryError(
            f"{work} needs {needed / 1e9:.1f} GB, and the device has {limit / 1e9:.1f} GB. {cure}"
        )
