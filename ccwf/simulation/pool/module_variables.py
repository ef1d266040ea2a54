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
from collections.abc import Collection, Iterable, Mapping
from types import CellType, FunctionType, GetSetDescriptorType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import xxhash

# Entries that Python itself keeps in a module or a class, and may add at any time.
_SKIPPED = {"__builtins__", "__loader__", "__spec__", "__warningregistry__", "__slotnames__"}
_SKIPPED |= {"__annotations__", "__annotations_cache__", "__annotate_func__"}
# Types that count by identity alone, since a site leaves no state behind in them. Sites in processes of their own would
# share the content of a mapped file too.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_BY_IDENTITY = (ModuleType, GetSetDescriptorType, type(vars(ABC)["_abc_impl"]), *_LOCKS, np.memmap)
# Types that hold other values, and that `pickle` refuses or only names.
_WRAPPERS = (CellType, MappingProxyType, property, staticmethod, classmethod, type(functools.cache(len)))
_PICKLING_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")


def digest_of(modules: Mapping[str, ModuleType], *more: object) -> bytes | None:
    """One digest of the modules' variables and of `more`.

    It is None if they hold something that cannot be looked into, such as an open file.
    """
    return _digest([*more, {name: _variables(module) for name, module in modules.items()}], modules)


def digests_by_name(modules: Mapping[str, ModuleType]) -> dict[str, bytes | int]:
    """A digest of each variable, under the key `module.name`.

    A value that cannot be looked into gets its `id`, which changes only when the variable is given another value.
    """
    return {
        f"{module_name}.{name}": _digest(value, modules) or id(value)
        for module_name, module in modules.items()
        for name, value in _variables(module).items()
        if not isinstance(value, ModuleType)  # importing a submodule adds it to its package's variables
    }


def places_of(module: object) -> list[str]:
    """The module's file or, for a namespace package, its directories.

    It goes around attribute lookup, which would make a lazy module load itself.
    """
    spec = object.__getattribute__(module, "__dict__").get("__spec__") if issubclass(type(module), ModuleType) else None
    if spec is None:
        return []
    return [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())


def _digest(value: object, own_modules: Collection[str]) -> bytes | None:
    digest = _HashingFile()
    try:
        _Walker(digest, own_modules).dump(value)
    except Exception:  # each class may refuse pickling with an exception of its own
        return None
    return digest.hash.digest()


class _HashingFile:
    """A file that keeps only the hash of what is written to it."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Walker(pickle.Pickler):
    """A pickler that also goes into the job's own functions and classes, which `pickle` would only name.

    It stops at the functions and classes of libraries.
    """

    def __init__(self, digest: _HashingFile, own_modules: Collection[str]) -> None:
        super().__init__(digest, protocol=5)
        self._own_modules = own_modules

    def reducer_override(self, value: Any) -> Any:
        # A value's parts are handed to `pickle` as a list of them, so the class `list` itself must be left to it.
        if value is list:
            return NotImplemented
        if (torch := sys.modules.get("torch")) and type(value) in (torch.Tensor, torch.nn.Parameter):
            return list, (), None, iter(_tensor_parts(value))
        parts = self._parts_of(value)
        if parts is None:
            return NotImplemented
        return list, (), None, iter([id(value), *parts])

    def _parts_of(self, value: Any) -> Iterable[object] | None:
        """What can change in a value, or None if `pickle` finds all that by itself."""
        if isinstance(value, FunctionType):
            own = value.__module__ in self._own_modules or "<locals>" in value.__qualname__
            return [value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)] if own else []
        if isinstance(value, type):
            return [_variables(value)] if value.__module__ in self._own_modules else []
        if isinstance(value, ModuleType) and value.__name__ not in sys.modules:  # it was loaded from a path
            return [_variables(value)]
        if isinstance(value, _WRAPPERS):  # an entry of an lru_cache only repeats its key and its value
            return [part for part in gc.get_referents(value) if not _holds_cache_entries(part)]
        if isinstance(value, _BY_IDENTITY) or _is_read_only_array(value):
            return []
        if type(value).__module__ in self._own_modules and self._chooses_what_to_pickle(type(value)):
            return gc.get_referents(value)
        return None

    def _chooses_what_to_pickle(self, kind: type) -> bool:
        """Whether the job's class has pickling hooks. Those tend to leave out just what it has loaded or opened."""
        own = (base for base in kind.__mro__ if base.__module__ in self._own_modules)
        return any(hook in vars(base) for base in own for hook in _PICKLING_HOOKS)


def _holds_cache_entries(part: object) -> bool:
    return type(part) is dict and type(next(iter(part.values()), None)).__name__ == "_lru_list_elem"


def _is_read_only_array(value: object) -> bool:
    """Whether `value` is an array of numbers that cannot be written, not even through an array that it is a view of."""
    if type(value) is not np.ndarray or value.flags.writeable or value.dtype.hasobject:
        return False
    return value.base is None or _is_read_only_array(value.base)


def _tensor_parts(tensor: Any) -> list[object]:
    """All that can change in a tensor. PyTorch's own pickling would leave out the gradient, and copy the numbers."""
    torch = sys.modules["torch"]
    plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
    numbers = tensor.detach().reshape(-1).cpu().view(torch.uint8).numpy() if plain else tensor.__reduce_ex__(5)
    gradient = tensor.grad if tensor.is_leaf else None
    return [numbers, tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, gradient, vars(tensor)]


def _variables(owner: ModuleType | type) -> dict[str, object]:
    return {name: value for name, value in vars(owner).items() if name not in _SKIPPED}
