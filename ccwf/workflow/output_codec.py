"""A workflow's output as one buffer, so that it is stored and travels as a model does, whatever its size.

The buffer has the value's arrays, and one more that holds the rest in MessagePack: the workflow's name, whether the
value is a set of files, and the value's tree (see `tensors/plain.py`). Each file is an array of bytes.
"""

from typing import Any, NamedTuple

import numpy as np

from ..codec import pack_value, unpack_value
from ..config.names import label_fault
from ..errors import Error, ProtocolError
from ..tensors.packed import Packed, pack_arrays
from ..tensors.plain import Builder, Flattener
from .output_files import OutputFiles

_HEAD = "head"  # the value's own arrays have numbers as their names
_NAME = "the output"


class CommittedOutput(NamedTuple):
    """What a workflow has committed as its output."""

    workflow: str
    value: Any
    """Plain values and arrays, or an `OutputFiles`."""


class _Flattener(Flattener):
    """The encoder of plain values, but for PyTorch's, which become arrays, text and tuples. A reader may lack it."""

    def flatten(self, value: Any, path: str, depth: int = 0) -> Any:
        match tree := super().flatten(value, path, depth):
            case ["torch", key]:
                return ["array", key]
            case ["torch dtype" | "torch device", name]:
                return name
            case ["torch size", *lengths]:
                return ["tuple", *lengths]
        return tree


def pack_output(workflow: str, value: object) -> Packed:
    """Copy the value. Raises an Error that names the first part of it which is no plain value or array."""
    is_files = isinstance(value, OutputFiles)
    if isinstance(value, OutputFiles):
        value = {path: np.frombuffer(contents, np.uint8) for path, contents in value.items()}
    flattener = _Flattener(_NAME)
    tree = flattener.flatten(value, _NAME)
    try:
        head = pack_value((workflow, is_files, tree))
    except UnicodeEncodeError:
        raise Error(f"{_NAME} holds text that is not valid Unicode") from None
    return pack_arrays({_HEAD: np.frombuffer(head, np.uint8), **flattener.arrays})


def unpack_output(packed: Packed, *, writable: bool = False) -> CommittedOutput:
    """Rebuild what `pack_output` made, on any machine. Its arrays are views of the buffer, unless `writable`."""
    try:
        match unpack_value(packed.view(_HEAD).data):
            case [str(workflow), bool(is_files), tree] if label_fault(workflow) is None:
                arrays = packed.copy() if writable and not is_files else packed.views()
                value = Builder(arrays, needs_torch=False).build(tree)
            case _:
                raise ValueError("it names no workflow")
        if is_files:
            value = OutputFiles({path: contents.data.cast("B") for path, contents in value.items()})
    except (Error, ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise ProtocolError("the output is malformed") from None
    return CommittedOutput(workflow, value)
