"""From what a job calls a model (a dict, a list, a module) to its named entries, with their ties and buffers."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import translate
from typing import Any

import numpy as np

from .arrays import Array, as_array, dtype_name, is_torch
from .extra_state import describe_extra_state, extra_state_of, is_extra_state
from .layout import Tensor, TensorError

_KNOWN_BUFFER = re.compile(
    r"""
    (?<![a-z]) (running|moving)_(mean|var|variance|stddev) (:0)? $  # BatchNorm and InstanceNorm, in PyTorch and Keras
    | (?<![a-z]) (num_batches_tracked|_extra_state) $
    | \b batch_stats \b  # BatchNorm in Flax
    | \b (activation_post_process|weight_fake_quant) (_[0-9]+)? \.  # PyTorch's ranges for quantisation
    | \b (weight_u|_u|_v) $  # PyTorch's spectral norm
    """,
    re.VERBOSE,
)


@dataclass
class Entries:
    """A model's named tensors, in its own order, before they are copied into one buffer."""

    tensors: list[Tensor] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    """For each tensor that holds no extra state."""

    def add(self, name: str, value: object) -> None:
        if is_extra_state(name, value):
            self.tensors.append(describe_extra_state(name, value))
        else:
            array = self.arrays[name] = as_array(name, value)
            self.tensors.append(Tensor(name, dtype_name(array.dtype), array.shape))

    def values(self) -> dict[str, Any]:
        """The model as a dict, in which tied tensors are one array."""
        return {
            tensor.name: extra_state_of(tensor) if tensor.extra_state else self.arrays[tensor.tied_to or tensor.name]
            for tensor in self.tensors
        }


def model_entries(weights: object) -> Entries:
    """A whole model. Tensors that are the same memory are tied, and a list's are named 0, 1, 2 and so on."""
    if isinstance(weights, Entries):
        return weights
    named, buffers = named_values(weights)
    entries = Entries()
    firsts: dict[Hashable, str] = {}
    for name, value in named.items():
        entries.add(name, value)
        if name in entries.arrays and entries.arrays[name].size:
            first = firsts.setdefault(_memory(value if is_torch(value) else entries.arrays[name]), name)
            if first != name:
                entries.tensors[-1] = entries.tensors[-1]._replace(tied_to=first, loose_tie=not is_torch(value))
    entries.tensors = mark_buffers(entries.tensors, lambda name: name in buffers or is_known_buffer(name))
    return entries


def named_values(weights: Any, names: Sequence[str] | None = None) -> tuple[dict[str, Any], Collection[str]]:
    """The values by name, and the names that `weights` itself declares as buffers. A list takes `names` in order."""
    if isinstance(weights, Mapping):
        return {_plain_name(name): value for name, value in weights.items()}, ()
    if callable(getattr(weights, "get_weights", None)) and hasattr(weights, "weights"):  # a Keras model
        weights = weights.weights
    elif callable(getattr(weights, "state_dict", None)):
        return _of_module(weights)
    if not isinstance(weights, list | tuple):
        raise TensorError(f"weights are a dict from names to arrays, a list or a module, not {type(weights).__name__}")
    if names is None:
        names = [str(index) for index in range(len(weights))]
    if len(weights) != len(names):
        counts = f"the list of weights has {len(weights)} tensors, and the model has {len(names)}"
        raise TensorError(f"{counts}. A list holds them all, in order; to leave some out, use a dict")
    named = dict(zip(names, weights, strict=True))
    # Keras's variables know their own names.
    return named, {name for name, value in named.items() if is_known_buffer(str(getattr(value, "path", "")))}


def _plain_name(name: Any) -> Any:
    """A name that a message can hold: NumPy's strings and enums become `str`. `as_array` refuses what is no string."""
    if not isinstance(name, str):
        return name
    try:
        return name.encode().decode()
    except UnicodeEncodeError:
        raise TensorError(f"a tensor's name {name!r} is not valid Unicode") from None


def _of_module(module: Any) -> tuple[dict[str, Any], Collection[str]]:
    """Return a module's state dict and its buffers' names. Those are found by memory, since hooks may rename them."""
    state = dict(module.state_dict())
    if not callable(getattr(module, "buffers", None)):
        return state, ()
    memories = {_memory(buffer) for buffer in module.buffers()} - {None}
    return state, {name for name, value in state.items() if is_torch(value) and _memory(value) in memories}


def _memory(value: Any) -> Hashable:
    """Return a key that is equal for two views of the very same numbers, or None for a tensor with no plain memory."""
    if isinstance(value, np.ndarray):
        return value.__array_interface__["data"][0], value.dtype, value.shape, value.strides
    try:
        return value.data_ptr(), value.device, value.dtype, tuple(value.shape), value.stride()
    except (RuntimeError, ValueError, AttributeError):
        return None


def is_known_buffer(name: str) -> bool:
    return _KNOWN_BUFFER.search(name) is not None


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a tensor's name is one of `patterns`, or matches one as a file's name would."""
    expression = re.compile("|".join(map(translate, patterns)))
    return lambda name: bool(patterns) and (name in patterns or expression.match(name) is not None)


def mark_buffers(tensors: Iterable[Tensor], is_buffer: Callable[[str], bool]) -> list[Tensor]:
    """Mark the buffers, and every tensor that is tied to one, so that a strategy cannot pull the two apart."""
    tensors = list(tensors)
    marked = {tensor.tied_to or tensor.name for tensor in tensors if tensor.buffer or is_buffer(tensor.name)}
    return [t._replace(buffer=True) if not t.buffer and (t.tied_to or t.name) in marked else t for t in tensors]
