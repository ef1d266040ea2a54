"""Plain values, such as an optimizer's state, as a tree that MessagePack can hold and the arrays that it refers to.

A container is a list that starts with its tag. The tags are a closed set: no tree ever names a class.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import Error, shareable
from .arrays import Array, as_array, as_torch, import_torch, is_torch
from .layout import TensorError

MAX_DEPTH = 32
_LEAVES = (type(None), int, float, str, bytes)  # which are their own trees
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered dict": OrderedDict, "counter": Counter}
_DEFAULTS: dict[str, Any] = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)} | {"none": None}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}
_DEFAULT_NAMES = {kind: name for name, kind in _DEFAULTS.items()}


@dataclass
class Flattener:
    """The encoder of plain values. It makes the tree of a value, and collects its arrays."""

    name: str
    """What the whole value is called."""
    exact: bool = False
    """Refuse what would come back as another type."""
    arrays: dict[str, Array] = field(default_factory=dict)

    def flatten(self, value: Any, path: str, depth: int = 0) -> Any:
        """Return the tree of `value`. `path` names the value in errors."""
        kind = type(value)
        if value is None or kind in (str, float, bool) or (kind is int and -(2**63) <= value < 2**63):
            return value
        if depth > MAX_DEPTH:
            raise self._fault(path[:80], f"is nested more than {MAX_DEPTH} deep, or holds itself")
        if kind in (list, tuple):  # the commonest kinds come first, since every message passes here
            return [_TAGS[kind], *self._items(value, path, depth)]
        if kind is dict:
            return [_TAGS[kind], *self._pairs(value, path, depth)]
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.ndarray | np.generic) or is_torch(value):
            key = str(len(self.arrays))
            try:
                self.arrays[key] = as_array(path, value)
            except TensorError as error:
                problem = str(error).removeprefix(f"tensor {path!r} ")
                raise self._fault(path, problem) from None
            return ["scalar" if isinstance(value, np.generic) else "torch" if is_torch(value) else "array", key]
        match value:
            case int() if not -(2**63) <= value < 2**63:  # such as in the state of a random generator
                return ["int", hex(value)]
            case bytes() if kind is bytes or not self.exact:
                return value
            case complex():
                return ["complex", value.real, value.imag]
            case range():
                return ["range", *self._items((value.start, value.stop, value.step), path, depth)]
            case deque() if kind is deque:
                return ["deque", value.maxlen, *self._items(value, path, depth)]
            case defaultdict() if kind is defaultdict and value.default_factory in _DEFAULT_NAMES:
                return ["default dict", _DEFAULT_NAMES[value.default_factory], *self._pairs(value, path, depth)]
            case _ if is_torch(value, "dtype"):
                return ["torch dtype", str(value).removeprefix("torch.")]
            case _ if is_torch(value, "device"):
                return ["torch device", str(value)]
            case _ if is_torch(value, "Size"):
                return ["torch size", *value]
            case _ if self.exact and kind not in _TAGS:
                pass
            case list() | tuple():
                return ["list" if isinstance(value, list) else "tuple", *self._items(value, path, depth)]
            case set() | frozenset():  # sorted, so that equal sets give equal bytes in every process
                return [_TAGS.get(kind, "set"), *self._items(sorted(value, key=repr), path, depth)]
            case Mapping():
                return [_TAGS.get(kind, "dict"), *self._pairs(value, path, depth)]
        return self.flatten_other(value, path)

    def flatten_other(self, value: Any, path: str) -> Any:
        """Refuse a value that is not plain. A subclass may know more kinds."""
        if type(value) is defaultdict:
            raise self._fault(path, "is a defaultdict with a factory of its own, which cannot be kept. Make it a dict")
        raise self._fault(path, f"is a {type(value).__name__}, but only plain values and arrays can be kept or sent")

    def _fault(self, path: str, problem: str) -> Error:
        """Make an error whose `path` stays at the site, since a key in the path may be a patient's id."""
        where = path if path == self.name else f"a value in {self.name}"
        return shareable(Error(f"{path} {problem}"), f"{where} {problem}")

    def _items(self, items: Iterable[Any], path: str, depth: int) -> list[Any]:
        return [self.flatten(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[Any, Any], path: str, depth: int) -> list[Any]:
        nodes = []
        for key, item in mapping.items():
            nodes.append(self.flatten(key, f"a key of {path}", depth + 1))
            nodes.append(self.flatten(item, f"{path}[{key!r}]", depth + 1))
        return nodes


@dataclass
class Builder:
    """The decoder of plain values. A malformed tree raises ValueError, TypeError or LookupError."""

    arrays: Mapping[str, Array]
    needs_torch: bool
    """Whether tensors have to come back as tensors. If not, they are arrays in a process that has no PyTorch loaded."""

    def build(self, node: Any, depth: int = 0) -> Any:
        if isinstance(node, _LEAVES):
            return node
        if depth > MAX_DEPTH:
            raise ValueError("nested too deep")
        match node:
            case [str(tag), *nodes] if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self._items(nodes, depth))
            case [str(tag), *nodes] if tag in _MAPPINGS:
                return _MAPPINGS[tag](self._pairs(nodes, depth))
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["array", str(key)]:
                return self.arrays[key]
            case ["scalar", str(key)]:
                return self.arrays[key][()]
            case ["torch", str(key)]:
                return as_torch(self.arrays[key]) if self.needs_torch or "torch" in sys.modules else self.arrays[key]
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["range", *nodes]:
                return range(*self._items(nodes, depth))
            case ["deque", limit, *nodes]:
                return deque(self._items(nodes, depth), limit)
            case ["default dict", str(default), *nodes]:
                return defaultdict(_DEFAULTS[default], self._pairs(nodes, depth))
            case ["torch dtype", str(name)] if is_torch(dtype := vars(import_torch()).get(name), "dtype"):
                return dtype
            case ["torch device", str(name)]:
                try:
                    return import_torch().device(name)
                except RuntimeError:
                    raise ValueError("unknown device") from None
            case ["torch size", *lengths]:
                return import_torch().Size(lengths)
        return self.build_other(node)

    def build_other(self, node: Any) -> Any:
        """The counterpart of `Flattener.flatten_other`."""
        raise ValueError("unknown tag")

    def _items(self, nodes: list[Any], depth: int) -> list[Any]:
        return [node if isinstance(node, _LEAVES) else self.build(node, depth + 1) for node in nodes]

    def _pairs(self, nodes: list[Any], depth: int) -> dict[Any, Any]:
        items = self._items(nodes, depth)
        return dict(zip(items[::2], items[1::2], strict=True))
