"""A model with new values for some of its tensors, as a workflow that takes its own steps makes in each round."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import as_array
from ..layout import Tensor, TensorError, is_float, layout_of
from ..packed import Packed, Weights, copy_into_layout
from .selection import copy_tensors, without
from .split_model import FrozenPart, SplitModel, frozen_digest, frozen_layout, names_to_freeze


def parameters_of(model: Packed) -> Weights:
    """Read-only views of the tensors that a gradient can change. Of tied ones there is only the first."""
    return {tensor.name: model.view(tensor.name) for tensor in model.layout.tensors if _is_parameter(tensor)}


def _is_parameter(tensor: Tensor) -> bool:
    is_second_name = bool(tensor.tied_to) and not tensor.loose_tie
    return is_float(tensor.dtype) and not (tensor.buffer or tensor.non_finite or is_second_name)


def replaced(model: Packed, given: Mapping[str, Any]) -> Packed:
    """`model` with these values of its parameters. The other tensors become its frozen part, if they are large."""
    layout = layout_of(
        tuple(t._replace(tied_to="", loose_tie=False) if t.loose_tie else t for t in model.layout.tensors)
    )
    values = {name: as_array(name, value) for name, value in given.items()}
    for name, value in values.items():
        if name not in layout.by_name or not _is_parameter(layout.by_name[name]):
            raise TensorError(f"tensor {name!r} is not one of the model's parameters")
        if value.shape != layout.by_name[name].shape:
            raise TensorError(f"tensor {name!r} has shape {value.shape}, and {layout.by_name[name].shape} in the model")
    values |= {tensor.name: values[tensor.tied_to] for tensor in layout.tensors if tensor.tied_to in values}

    frozen = names_to_freeze(layout, layout.by_name.keys() - values.keys())
    own = without(layout, frozen)
    with np.errstate(over="ignore"):  # a commit refuses infinity, and names the tensor
        changing = copy_into_layout(own, {name: model.view(name) for name in own.offsets} | values)
    return SplitModel(layout, changing, _frozen_part(model, frozen)) if frozen else changing


def _frozen_part(model: Packed, names: frozenset[str]) -> FrozenPart:
    if isinstance(model, SplitModel) and model.frozen.layout.offsets.keys() == names:
        return model.frozen
    layout = frozen_layout(model.layout, names)
    return FrozenPart(layout, copy_tensors(model, layout), frozen_digest(model, layout))
