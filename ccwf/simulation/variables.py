"""A digest of all that a job's modules hold, by which a worker sees whether a task has changed any of it.

`pickle` serves only to walk the objects, since it knows the state of arrays, generators and most libraries' classes.
What it writes goes into the hash, and is neither kept nor ever loaded.
"""

import functools
import gc
import pickle
import sys
import threading
from abc import ABC
from collections.abc import Collection, Mapping
from types import CellType, FunctionType, GetSetDescriptorType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import xxhash

# Python's own notes in a module or a class.
_SKIPPED = {"__builtins__", "__loader__", "__spec__", "__warningregistry__", "__slotnames__"}
# These have no state that a site could leave behind. A mapped file is shared among processes too.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_BY_IDENTITY = (ModuleType, GetSetDescriptorType, type(vars(ABC)["_abc_impl"]), *_LOCKS, np.memmap)
# `pickle` refuses these, or only names them.
_WRAPPERS = (CellType, MappingProxyType, property, staticmethod, classmethod, type(functools.cache(len)))


def digest_of(modules: Mapping[str, ModuleType], *more: object) -> bytes | None:
    """None if they hold something that cannot be looked into, such as an open file."""
    digest = _Digest()
    try:
        _Walker(digest, modules).dump([*more, {name: _variables(module) for name, module in modules.items()}])
    except Exception:  # any class may refuse in its own way
        return None
    return digest.hash.digest()


class _Digest:
    """A file that keeps only the hash of what is written to it."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Walker(pickle.Pickler):
    """Goes into the job's own functions and classes, which `pickle` would only name, and stops at libraries'."""

    def __init__(self, digest: _Digest, own_modules: Collection[str]) -> None:
        super().__init__(digest, protocol=5)
        self._own_modules = own_modules

    def reducer_override(self, value: Any) -> Any:
        if value is list:  # what stands for the others below
            return NotImplemented
        if isinstance(value, FunctionType):
            own = value.__module__ in self._own_modules or "<locals>" in value.__qualname__
            parts = [value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)] if own else []
        elif isinstance(value, type):
            parts = [_variables(value)] if value.__module__ in self._own_modules else []
        elif isinstance(value, ModuleType) and value.__name__ not in sys.modules:  # one that was loaded from a path
            parts = [_variables(value)]
        elif isinstance(value, _WRAPPERS):
            parts = gc.get_referents(value)
        elif isinstance(value, _BY_IDENTITY):
            parts = []
        else:
            return NotImplemented
        return list, (), None, iter([id(value), *parts])


def _variables(owner: ModuleType | type) -> dict[str, object]:
    return {name: value for name, value in vars(owner).items() if name not in _SKIPPED}
