"""Objects as JSON and a list of arrays, and back.

None, booleans, integers, finite floats and strings stand for themselves. Anything else is a list
that starts with its tag.
"""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkern.kernels.mapped import Function
from jaxkern.params import Tunable
from jaxkern.runtime.precision import is_traced
from jaxkern.schema import State
from jaxkern.storage.registry import UnknownTypeError, lookup, name_of, schema_of
from jaxkern.storage.schemas import RETIRED

MOST_LEVELS = 100


class Encoder:
    """Walks one object.

    Attributes:
        arrays: Those that the nodes refer to by position.
        networks: One for each distinct architecture, in the order of their first appearance.
    """

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.networks: list[Any] = []
        self._architectures: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any, depth: int = 0) -> Any:
        def each(*values: Any) -> list[Any]:
            return [self.encode(part, depth + 1) for part in values]

        if depth > MOST_LEVELS:
            raise ValueError(
                f"Cannot save an object that is nested over {MOST_LEVELS} levels deep."
            )
        if isinstance(value, np.generic):
            return ["scalar", self._array(value)]
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else ["float", str(value)]
        if isinstance(value, np.ma.MaskedArray):
            mask = np.ma.getmaskarray(value)
            return ["masked", *each(np.where(mask, np.zeros((), value.dtype), value.data), mask)]
        if isinstance(value, np.ndarray) and value.dtype == object:
            return ["objects", value.shape, *each(*value.flat)]
        if eqx.is_array(value):
            return ["array", self._array(value)]
        if type(value) in (list, tuple, set):
            return [type(value).__name__, *each(*value)]
        if isinstance(value, dict):
            return ["dict", *each(*(part for item in value.items() for part in item))]
        if isinstance(value, range | slice):
            return [type(value).__name__, *each(value.start, value.stop, value.step)]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if isinstance(value, np.random.RandomState):
            return ["random", *each(*value.get_state())]
        if hasattr(value, "tocsr"):
            csr = value.tocsr()
            return ["sparse", csr.shape, *each(csr.data, csr.indices, csr.indptr)]
        if isinstance(value, Function):
            return ["warp", *each(value.unwrapped())]
        if name := name_of(type(value)):
            schema = schema_of(type(value))
            state = schema.pack(value)
            nodes = dict(zip(state, each(*state.values()), strict=True))
            return ["object", name, nodes, schema.version]
        if hasattr(value, "to_numpy") and np.ndim(value) == 1:  # Such as a DataFrame's columns.
            return self.encode(value.to_numpy(), depth)
        if isinstance(value, eqx.Module) and not isinstance(value, Tunable):
            return self._network(value)
        if callable(value) and (name := name_of(value)):
            return ["named", name]
        raise TypeError(
            f"Cannot save {value!r}. A kernel or a named function of your own can be saved once "
            "you have passed it to jaxkern.register, under a name that nothing else took since."
        )

    def _array(self, value: Any) -> int:
        if is_traced(value):
            raise TypeError("Cannot save under jit, grad or vmap.")
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self.arrays), value  # Holding it keeps its id unique.
            self.arrays.append(np.asarray(value))
        return self._seen[id(value)][0]

    def _network(self, network: Any) -> list[Any]:
        """Only its weights: the rest is code."""
        weights, rest = eqx.partition(network, eqx.is_array)
        architecture = rest, [weight.shape for weight in jax.tree.leaves(weights)]
        if architecture not in self._architectures:
            self._architectures.append(architecture)
            self.networks.append(network)
        number = self._architectures.index(architecture)
        leaves = jax.tree.leaves_with_path(weights)
        arrays = {jax.tree_util.keystr(at): self._array(weight) for at, weight in leaves}
        return ["network", number, arrays, _function_names(rest)]


def _function_names(network: Any) -> dict[str, str]:
    """Those of its activations, by which a template with the right shapes can still be wrong."""
    leaves = jax.tree.leaves_with_path(network)
    names = {jax.tree_util.keystr(at): getattr(leaf, "__name__", "") for at, leaf in leaves}
    return {at: name for at, name in names.items() if name not in ("", "<lambda>")}


def decode(node: Any, arrays: Sequence[np.ndarray], networks: Sequence[Any]) -> Any:
    """The object that `Encoder.encode` made the node of, with weights put into the networks."""

    def each(nodes: Any) -> list[Any]:
        return [decode(part, arrays, networks) for part in nodes]

    def each_array(nodes: Any) -> list[Any]:
        """NumPy would make an array of anything else, and a large one of a range."""
        parts = each(nodes)
        if not all(isinstance(part, np.ndarray) for part in parts):
            raise ValueError(f"{node[0]} needs arrays")
        return parts

    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["float", str(text)]:
            return float(text)
        case ["array", int(number)]:
            return arrays[number]
        case ["scalar", int(number)]:
            return arrays[number][()]
        case ["masked", *parts]:
            return np.ma.masked_array(*each_array(parts))
        case ["objects", shape, *parts]:
            return np.fromiter(each(parts), object).reshape(shape)
        case ["list" | "tuple" | "set" as kind, *parts]:
            return {"list": list, "tuple": tuple, "set": set}[kind](each(parts))
        case ["dict", *parts]:
            return dict(zip(each(parts[::2]), each(parts[1::2]), strict=True))
        case ["range" | "slice" as kind, *parts]:
            return (range if kind == "range" else slice)(*each(parts))
        case ["dtype", str(text)]:
            return np.dtype(text)
        case ["random", *parts]:
            (generator := np.random.RandomState()).set_state(tuple(each(parts)))
            return generator
        case ["sparse", shape, *parts]:
            from scipy import sparse

            (matrix := sparse.csr_array(tuple(each_array(parts)), tuple(shape))).check_format()
            return matrix
        case ["warp", part]:
            return Function.of(*each([part]))
        case ["named", str(name)]:
            return lookup(name)
        case ["object", str(name), dict(nodes), *version]:  # Format 1 gives no version.
            return _built(name, dict(zip(nodes, each(nodes.values()), strict=True)), *version)
        case ["network", int(number), dict(weights), dict(functions)]:
            return _filled(
                networks[number:], {at: arrays[n] for at, n in weights.items()}, functions
            )
    raise ValueError(f"unknown entry {str(node)[:40]}")


def _built(name: str, state: State, version: int = 1) -> Any:
    if name in RETIRED:
        return None
    schema = schema_of(kind := lookup(name))
    if version not in range(1, schema.version + 1):
        raise UnknownTypeError(
            f"The file holds version {version} of {name}, but this jaxkern reads up to "
            f"{schema.version}. Upgrade jaxkern."
        )
    return schema.build(kind, state, version)


def _filled(
    templates: Sequence[Any], weights: dict[str, np.ndarray], functions: dict[str, str]
) -> Any:
    """The first template, with these weights in place of its own."""
    own, rest = eqx.partition(templates[0] if templates else None, eqx.is_array)
    shapes = {jax.tree_util.keystr(at): leaf.shape for at, leaf in jax.tree.leaves_with_path(own)}
    saved = {at: weight.shape for at, weight in weights.items()}
    differs = any(functions.get(at, name) != name for at, name in _function_names(rest).items())
    if not templates or shapes != saved or differs:
        raise UnknownTypeError(
            "The file holds a network's weights, but not its code. Pass load(path, like=...) a "
            f"kernel or model whose network has the same parts: {saved | functions}."
        )
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(own), map(weights.get, shapes)), rest)
