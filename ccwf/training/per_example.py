"""The gradient of each example of a batch, for a PyTorch module. `dp_sgd` needs them apart, to clip each patient's."""

import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from ..errors import Error
from ..tensors.arrays import as_array, import_torch
from ..tensors.packed import Weights

Tensors: TypeAlias = dict[str, Any]
ExampleLoss: TypeAlias = Callable[[Tensors, Any], Any]  # of the parameters and one example


def per_example_gradients(module: Any, loss: Callable[[Any, Any], Any], inputs: Any, targets: Any) -> Weights:
    """For each parameter that requires a gradient: the gradient of `loss(module(inputs), targets)` for each example.

    `inputs` is a tensor, or a tuple or dict of them for a module with several arguments. `module` and `loss` see each
    example as a batch of one. Tied parameters appear once, under their first name. The module is left as it was.
    """
    torch = import_torch()
    _refuse_layers_that_mix_examples(module)
    parameters = {name: value.detach() for name, value in module.named_parameters() if value.requires_grad}
    if not parameters:
        raise Error("per_example_gradients needs a parameter that requires a gradient, and the module has none")
    batch = _each_tensor(torch.as_tensor, (inputs, targets))
    sizes: set[int] = set()
    _each_tensor(lambda tensor: sizes.add(len(tensor) if tensor.ndim else -1), batch)
    if len(sizes) != 1 or -1 in sizes:
        raise Error("per_example_gradients needs inputs and targets with the same number of rows, one for each example")
    [rows] = sizes

    # Dropout gets a secret seed. With a known one, a further patient would move every later patient to another known
    # mask, and so change more of the sum than the clipping allows for.
    with torch.random.fork_rng(devices={value.device for value in module.parameters() if value.is_cuda}):
        torch.manual_seed(secrets.randbits(63))
        gradients = _gradients(partial(_example_loss, module, loss), parameters, batch, rows)
    return {name: as_array(name, each.float() if each.itemsize < 4 else each) for name, each in gradients.items()}


def _refuse_layers_that_mix_examples(module: Any) -> None:
    nn = import_torch().nn
    for name, layer in module.named_modules():
        where = f"the layer {name!r}" if name else "the module"
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and (layer.training or layer.running_mean is None):
            raise Error(
                f"{where} is a batch norm that uses the batch's statistics, so one patient would change the others' "
                "gradients. Use GroupNorm or LayerNorm, or call .eval() on it to keep statistics from public data"
            )
        if layer.training and getattr(layer, "track_running_stats", False):
            raise Error(f"{where} keeps running statistics of the data. Set its track_running_stats to False")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise Error(f"{where} has max_norm, so one patient would rescale the others' embeddings. Leave that out")


def _example_loss(module: Any, loss: Callable[[Any, Any], Any], parameters: Tensors, example: Any) -> Any:
    inputs, targets = _each_tensor(lambda tensor: tensor.unsqueeze(0), example)
    arguments, keywords = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
    buffers = {name: value.clone() for name, value in module.named_buffers()}  # so that no example leaves a trace
    output = import_torch().func.functional_call(module, (parameters, buffers), arguments, keywords)
    return loss(output, targets).sum()


def _gradients(example_loss: ExampleLoss, parameters: Tensors, batch: Any, rows: int) -> Tensors:
    torch = import_torch()
    if rows:
        try:
            at_once = torch.func.vmap(torch.func.grad(example_loss), in_dims=(None, 0), randomness="different")
            return dict(at_once(parameters, batch))
        except RuntimeError:
            pass  # vmap lacks some layers, such as GRU, and any branch on a value. A real fault recurs below
    gradients = {name: value.new_zeros((rows, *value.shape)) for name, value in parameters.items()}
    leaves = {name: value.detach().requires_grad_() for name, value in parameters.items()}
    for row in range(rows):
        with torch.enable_grad():
            value = example_loss(leaves, _each_tensor(partial(torch.select, dim=0, index=row), batch))
        found = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        for name, gradient in zip(leaves, found, strict=True):
            gradients[name][row] = gradient.to_dense()
    return gradients


def _each_tensor(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its tuples and dicts."""
    if isinstance(value, Mapping):
        return {key: _each_tensor(function, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_each_tensor(function, item) for item in value)
    return function(value)
