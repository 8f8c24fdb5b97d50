"""The wrapper of public calls, which keeps their precision whatever JAX's x64 flag says."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.inputs import as_numbers, column_names, is_single
from jaxkern.params import for_columns
from jaxkern.runtime.hardware import require_own_process, working_dtype
from jaxkern.runtime.precision import Numbers, holds_numbers, is_traced, is_tracing, on_host
from jaxkern.runtime.printing import Readable
from jaxkern.runtime.sealing import sealed

P = ParamSpec("P")
T = TypeVar("T")


def float64_scope() -> contextlib.AbstractContextManager[Any]:
    """The scope of every direct computation."""
    require_own_process()
    return jax.enable_x64(True)


def keeps_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Let a call on float64 data compute in float64.

    With the flag off, a direct call gives float64 results as NumPy arrays, since a float64 JAX
    array would narrow at its next use. A traced call gives them in float32.
    """
    parameters = list(inspect.signature(function).parameters)

    def narrowing(args: Any, kwargs: Any) -> Any:
        result = function(*map(_restored, args), **kwargs)
        return result.narrowed() if isinstance(result, Precise) else _narrowed(result)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # A fit has found the columns that its kernel names, and checks X against its own.
        names = column_names((dict(zip(parameters, args, strict=False)) | kwargs).get("X"))
        if names and args and not isinstance(args[0], Precise):
            args = for_columns(args[0], names), *args[1:]  # type: ignore[assignment]
        if not is_tracing():
            with float64_scope():
                result = function(*map(_restored, args), **kwargs)
            return protected(jax.tree.map(_deliver, result))
        require_own_process()
        if jax.enable_x64.value:
            return function(*args, **kwargs)
        args, kwargs = jax.tree.map(_unshared, (args, kwargs))
        if _needs_float64(dict(zip(parameters, args, strict=False)) | kwargs):
            return sealed(narrowing, args, kwargs, x64=True)
        return function(*args, **kwargs)

    return wrapper


class precise_method:
    """`keeps_precision` for a method, whose bound form can be passed to `jax.jit` as it is.

    Equinox would bind it to an object that hashes the module's arrays, which `jax.jit` refuses.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = keeps_precision(function)

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self.function
        bound = jax.tree_util.Partial(self.function, module)
        bound.__doc__ = self.function.__doc__
        return bound


class Precise(Readable):
    """A fit whose float64 arrays outlast a trace that narrows them to float32.

    The terms of a fit can be millions of times their sum, so float32 cannot hold them.

    Attributes:
        digits: Each such array again, by its path, in a form that JAX leaves alone: a view of a
            NumPy array's bits, or a float64 value from a sealed call.
    """

    digits: dict[str, Numbers] | None = eqx.field(default=None, kw_only=True, repr=False)

    @property
    def is_double(self) -> bool:
        """Whether the fit was made in float64."""
        raise NotImplementedError

    def padded(self) -> Self:
        """With its leaves in the shapes that a trace is to see."""
        return self

    def protected(self) -> Self:
        """With the `digits` of its float64 arrays."""
        digits = {
            jax.tree_util.keystr(path): leaf[..., None].view(np.uint32) if is_numpy else leaf
            for path, leaf in jax.tree.leaves_with_path(self._with(None))
            if (is_numpy := isinstance(leaf, np.ndarray | np.generic)) or is_traced(leaf)
            if leaf.dtype == np.float64
        }
        return self._with(digits or None)

    def narrowed(self) -> Self:
        """With float32 tracers, which is what a caller's own operations expect."""
        return jax.tree.map(_narrowed, self._with(None))._with(self.protected().digits)

    def widened(self) -> Self:
        """With the float64 arrays that it was made with. This needs x64 on."""
        digits = self.digits or {}

        def restored(path: Any, leaf: Any) -> Any:
            return _widened(leaf, digits.get(jax.tree_util.keystr(path)))

        return jax.tree.map_with_path(restored, self._with(None))

    def _with(self, digits: dict[str, Numbers] | None) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), digits=digits)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle would hold each view as a second copy."""
        whole = as_made(self)
        fields = {field.name: getattr(whole, field.name) for field in dataclasses.fields(self)}
        return _unpickled, (type(self), fields | {"digits": None})


def protected(result: T) -> T:
    """The result. If it is a fit, it can now be the argument of any trace."""
    if not isinstance(result, Precise):
        return result
    fit = result.padded()
    return fit.protected() if fit.is_double else fit


def as_made(value: T) -> T:
    """The value, or for a fit that came out of a trace in float32, its float64 arrays again."""
    with jax.enable_x64(True):
        return value if (whole := _restored(value)) is value else on_host(whole)


def _unpickled(kind: type[Precise], fields: dict[str, Any]) -> Precise:
    return protected(kind(**fields))


def _needs_float64(arguments: dict[str, Any]) -> bool:
    """Whether a traced call has data or a fit that float32 would spoil."""

    def is_double(name: str, value: Any) -> bool:
        if isinstance(value, Precise):
            return value.digits is not None or value.is_double
        if name not in ("X", "Z", "y") or value is None or is_traced(value):
            return False
        dtype = as_numbers(value, name).dtype
        return bool(dtype == np.float64) if name == "y" else not is_single(dtype)

    return working_dtype() == np.float64 and any(map(is_double, arguments, arguments.values()))


def _restored(argument: Any) -> Any:
    """The argument, or for a fit that a trace has narrowed, the fit as it was."""
    is_narrowed = isinstance(argument, Precise) and argument.digits and not argument.is_double
    return argument.widened() if is_narrowed else argument


def _narrowed(leaf: Any) -> Any:
    if not isinstance(leaf, jax.core.Tracer) or leaf.dtype not in (np.float64, np.int64):
        return leaf
    if leaf.dtype == np.float64:
        return leaf.astype(np.float32)
    # The largest integer marks a failure, and so must stay the largest.
    return jnp.minimum(leaf, np.iinfo(np.int32).max).astype(np.int32)


def _widened(leaf: Any, digits: Numbers) -> Any:
    """The digits, where the leaf is still their rounding. The caller may have changed it since."""
    if digits is None or getattr(leaf, "dtype", None) != np.float32:
        return leaf
    if digits.dtype == np.uint32 and digits.shape == (*leaf.shape, 2):
        # Bits have no derivative, so the leaf's is the one to keep.
        change = jnp.where(jnp.isfinite(leaf), leaf - lax.stop_gradient(leaf), 0)
        digits = lax.bitcast_convert_type(digits, np.float64) + change
    if digits.dtype != np.float64 or digits.shape != leaf.shape:
        return leaf
    return jnp.where(digits.astype(np.float32) == leaf, digits, leaf)


def _unshared(leaf: Any) -> Any:
    """JAX remembers the narrowed form of a constant by identity, and would reuse it under x64."""
    return leaf.view() if isinstance(leaf, np.ndarray) else leaf


def _deliver(leaf: Any) -> Any:
    if not (isinstance(leaf, np.ndarray | np.generic) or holds_numbers(leaf)):
        return leaf
    if jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype:
        return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)
    return on_host(leaf)[()] if leaf.ndim == 0 else on_host(leaf)
