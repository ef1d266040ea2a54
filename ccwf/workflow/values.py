"""The values that workflows send, commit and keep in `ctx.state`, as bytes and attached models.

A container is a list that starts with its tag. The tags are a closed set: no message ever names a class.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, cast

import msgspec
import numpy as np

from ..errors import Error, ProtocolError, shareable
from ..tensors.layout import ITEM_SIZES
from ..tensors.model import Model, model_of, source_of
from ..tensors.packed import Packed, Source, Weights, as_array, as_torch, is_torch, pack
from ..tensors.stored import Stored
from ..trust.encoding import decode, encode
from .records import Score, Update

MAX_DEPTH = 32


@dataclass
class _Flattener:
    name: str
    """What the whole value is called."""
    exact: bool = False
    """Refuse what would come back as another type."""
    models: list[Source] = field(default_factory=list)
    arrays: Weights = field(default_factory=dict)

    def flatten(self, value: Any, path: str, depth: int = 0) -> Any:
        if value is None or type(value) in (str, float, bool) or (type(value) is int and -(2**63) <= value < 2**63):
            return value
        if depth > MAX_DEPTH:
            raise self._fault(path[:80], f"is nested more than {MAX_DEPTH} deep, or holds itself")
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.ndarray | np.generic) or is_torch(value):
            array = as_array(self.name, value)
            if array.dtype.name not in ITEM_SIZES:
                raise self._fault(path, f"is an array of {array.dtype}; only numbers and booleans can be kept or sent")
            self.arrays[str(len(self.arrays))] = array
            tag = "scalar" if isinstance(value, np.generic) else "torch" if is_torch(value) else "array"
            return [tag, str(len(self.arrays) - 1)]
        match value:
            case int() if not -(2**63) <= value < 2**63:  # such as in the state of a random generator
                return ["int", hex(value)]
            case bytes():
                return value
            case _ if self.exact and type(value) not in (list, tuple, dict, OrderedDict):
                pass
            case list() | tuple():
                items = (self.flatten(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value))
                return ["list" if isinstance(value, list) else "tuple", *items]
            case Mapping():
                pairs = (
                    (
                        self.flatten(key, f"a key of {path}", depth + 1),
                        self.flatten(item, f"{path}[{key!r}]", depth + 1),
                    )
                    for key, item in value.items()
                )
                return ["dict", *(part for pair in pairs for part in pair)]
            case Model():
                self.models.append(source_of(value))
                return ["model", len(self.models) - 1]
            case Score():
                return ["score", msgspec.to_builtins(value, enc_hook=lambda number: number.item())]
            case Update(model, score):
                return ["update", self.flatten(model_of(source_of(model)), path), self.flatten(score, path)]
        raise self._fault(path, f"is a {type(value).__name__}, but only plain values and arrays can be kept or sent")

    def _fault(self, path: str, problem: str) -> Error:
        """The path stays at the site, since a key in it may be a patient's id."""
        where = path if path == self.name else f"a value in {self.name}"
        return shareable(Error(f"{path} {problem}"), f"{where} {problem}")


def to_bytes(value: object, name: str, exact: bool = False) -> tuple[bytes, list[Source]]:
    """Arrays are copied into one last model, so that they travel as bulk, whatever their size."""
    flattener = _Flattener(name, exact)
    tree = flattener.flatten(value, name)
    arrays: list[Source] = [pack(flattener.arrays)] if flattener.arrays else []
    try:
        return encode((bool(arrays), tree)), flattener.models + arrays
    except UnicodeEncodeError:
        raise Error(f"{name} holds text that is not valid Unicode") from None


async def from_bytes(body: bytes, models: Sequence[Source]) -> Any:
    has_arrays, tree = decode(body, tuple[bool, Any])
    return _rebuild(tree, models, (await models[-1].load()).copy() if has_arrays and models else {})


def freeze(value: object, name: str) -> Stored:
    body, models = to_bytes(value, name, exact=True)
    return Stored(body, cast(list[Packed], models))


def thaw(stored: Stored) -> Any:
    tree = decode(stored.body, tuple[bool, Any])[1]
    if _holds_torch(tree):
        import_module("torch")  # a job that imports it inside `train` has not done so yet in a new process
    return _rebuild(tree, [], stored.models[0].copy() if stored.models else {})


def _holds_torch(node: Any) -> bool:
    return isinstance(node, list) and (node[0] == "torch" or any(map(_holds_torch, node[1:])))


def _rebuild(tree: Any, models: Sequence[Source], arrays: Weights) -> Any:
    try:
        return _build(tree, models, arrays, 0)
    except (ValueError, TypeError, LookupError, msgspec.ValidationError) as error:
        raise ProtocolError(f"a peer sent a malformed value: {error}") from None


def _build(node: Any, models: Sequence[Source], arrays: Weights, depth: int) -> Any:
    if node is None or isinstance(node, int | float | str | bytes):
        return node
    if depth > MAX_DEPTH:
        raise ValueError("nested too deep")
    match node:
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["array" | "scalar" as tag, str(key)]:
            return arrays[key] if tag == "array" else arrays[key][()]
        case ["torch", str(key)]:
            return as_torch(arrays[key]) if "torch" in sys.modules else arrays[key]
        case ["model", int(index)]:
            return model_of(models[index])
        case ["score", fields]:
            return msgspec.convert(fields, Score)
        case ["update", ["model", int(index)], ["score", fields]]:
            return Update(model_of(models[index]), msgspec.convert(fields, Score))
        case ["list" | "tuple" | "dict" as tag, *nodes]:
            items = [_build(item, models, arrays, depth + 1) for item in nodes]
            if tag == "dict":
                return dict(zip(items[::2], items[1::2], strict=True))
            return items if tag == "list" else tuple(items)
    raise ValueError("unknown tag")


NO_STATE = freeze({}, "ctx.state")
