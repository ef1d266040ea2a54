"""Weights as a list for each layer, `{"dense": [kernel, bias]}`, for the scripts of an integration that has them so.

In the job's model each tensor is named by its layer, a separator and its position, such as `dense_0`.
"""

from collections.abc import Mapping
from typing import Any


def by_layer(tensors: Mapping[str, Any], separator: str) -> dict[str, Any]:
    """Each layer's tensors as a list, in the model's order. A tensor with no separator in its name stays as it is."""
    layers: dict[str, Any] = {}
    for name, tensor in tensors.items():
        layer, found, _ = name.rpartition(separator)
        if found:
            layers.setdefault(layer, []).append(tensor)
        else:
            layers[name] = tensor
    return layers


def by_tensor(layers: Mapping[str, Any], separator: str) -> dict[str, Any]:
    """The reverse of `by_layer`. A layer without weights leaves no trace."""
    tensors: dict[str, Any] = {}
    for layer, value in layers.items():
        if isinstance(value, list | tuple):
            tensors |= {f"{layer}{separator}{position}": tensor for position, tensor in enumerate(value)}
        else:
            tensors[layer] = value
    return tensors
