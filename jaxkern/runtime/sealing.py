"""Call a function as one operation, which JAX's transformations can enter only through its rules.

JAX traces a backward pass, and lowers, after the call has returned. So it would do both under the
caller's x64 flag. And JAX 0.10 drops the rules for second derivatives in the body of a loop. Each
rule here transforms the whole function under the function's own flag, and seals the result again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

_sealed = Primitive("sealed")
_sealed.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """A traced function, and the flag that it was traced under."""

    program: Any
    x64: bool

    def __call__(self, *operands: Any) -> Any:
        with jax.enable_x64(self.x64):
            return jaxpr_as_fun(self.program)(*operands)


def sealed(function: Callable[..., T], *arguments: Any, x64: bool) -> T:
    """`function(*arguments)` under this x64 flag. What is concrete going in or out stays so."""
    traced, concrete = eqx.partition(arguments, _is_tracer)
    concrete_results: list[Any] = []

    def traced_results(traced: Any) -> Any:
        moving, fixed = eqx.partition(function(*eqx.combine(traced, concrete)), _is_tracer)
        concrete_results.append(fixed)
        return moving

    results = _bind(traced_results, traced, x64=x64)
    return eqx.combine(results, concrete_results[0])


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _bind(function: Callable[..., T], *trees: Any, x64: bool) -> T:
    """The sealed function of some trees of arrays."""
    types = jax.tree.map(jax.typeof, trees)
    with jax.enable_x64(x64):
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
        captured, constants = eqx.partition(list(program.consts), _is_tracer)

        def explicit(captured: Any, *operands: Any) -> Any:
            return jax.core.eval_jaxpr(program.jaxpr, eqx.combine(captured, constants), *operands)

        # Tracers that the function closes over become operands too.
        if jax.tree.leaves(captured):
            program = jax.make_jaxpr(explicit)(captured, *jax.tree.leaves(types))
    results = _sealed.bind(*jax.tree.leaves((captured, trees)), call=_Call(program, x64))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    with jax.enable_x64(call.x64):
        return mlir.lower_fun(call, multiple_results=True)(context, *operands)


def _restricted(call: _Call, is_output: list[bool], fixed: Any, moving: Any) -> Any:
    """Some of the call's results, from its operands in two complementary parts."""
    return eqx.filter(call(*eqx.combine(fixed, moving)), is_output)


def _jvp(primals: Any, tangents: Any, *, call: _Call) -> Any:
    is_float = [jnp.issubdtype(kind.dtype, jnp.inexact) for kind in call.program.out_avals]
    changes = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    moving, fixed = eqx.partition(list(primals), [change is not None for change in changes])

    def push(fixed: Any, moving: Any, changes: Any) -> Any:
        function = functools.partial(_restricted, call, is_float, fixed)
        return jax.jvp(function, (moving,), (changes,))[1]

    # A separate call, so that reverse mode knows the results before it knows their tangents.
    results = _sealed.bind(*primals, call=call)
    found = _bind(push, fixed, moving, changes, x64=call.x64)
    return results, [
        ad.Zero(kind.to_tangent_aval()) if tangent is None else tangent
        for kind, tangent in zip(call.program.out_avals, found, strict=True)
    ]


def _transpose(cotangents: Any, *operands: Any, call: _Call) -> Any:
    given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    is_given = [cotangent is not None for cotangent in given]
    fixed = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    linear = [operand.aval if ad.is_undefined_primal(operand) else None for operand in operands]

    def pull(fixed: Any, given: Any) -> Any:
        function = functools.partial(_restricted, call, is_given, fixed)
        return jax.linear_transpose(function, linear)(given)[0]

    return _bind(pull, fixed, given, x64=call.x64)


def _batch(axis: Any, operands: Any, axes: Any, *, call: _Call) -> Any:
    if all(at is None for at in axes):
        results = _sealed.bind(*operands, call=call)
        return results, [None] * len(results)
    results = _bind(jax.vmap(call, tuple(axes)), *operands, x64=call.x64)
    return results, [0] * len(results)


_sealed.def_impl(lambda *operands, call: call(*operands))
_sealed.def_effectful_abstract_eval(lambda *_, call: (call.program.out_avals, call.program.effects))
mlir.register_lowering(_sealed, _lower)
ad.primitive_jvps[_sealed] = _jvp
ad.primitive_transposes[_sealed] = _transpose
batching.fancy_primitive_batchers[_sealed] = _batch
