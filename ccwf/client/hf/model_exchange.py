"""The tensors of a trainer's model under the names that the job's model has."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...errors import Error, listing
from ...tensors.packed import to_torch
from .options import PatchOptions, has_adapter


class ModelExchange:
    """The way of tensors into and out of one trainer's model.

    The job's model is either an adapter, with the names that PEFT gives it in a file, or a whole state dict.
    """

    def __init__(self, trainer: Any, options: PatchOptions) -> None:
        self._trainer = trainer
        self._options = options

    @property
    def _model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    def load(self, params: Mapping[str, Any], personal: Collection[str]) -> list[str]:
        """Load a model of the job, and return what differs between the two where that is allowed.

        Those of its tensors that are named in `personal` keep the trainer's values, unless they are frozen.
        """
        model = self._model
        given = {self._own_name(name): value for name, value in to_torch(params).items()}
        whole = model.state_dict()
        adapter = self._adapter()
        is_adapter = self._is_adapter(given, adapter, whole)
        # An adapter may come with other tensors, such as embeddings that were resized.
        known = whole | adapter if is_adapter else whole
        matching = {name: value for name, value in given.items() if name in known}
        if not matching:
            raise Error(
                f"the job's model and the trainer's have no tensor in common. The job's has {_names(params)}, and the "
                f"trainer's {_names(adapter if is_adapter else whole)}. If a prefix is all that differs, give it to "
                "patch() as server_key_prefix"
            )
        for name, value in matching.items():
            if torch.is_tensor(value) and value.shape != known[name].shape:
                shapes = f"{tuple(value.shape)} in the job's model, and {tuple(known[name].shape)} in the trainer's"
                raise Error(f"tensor {name!r} has shape {shapes}")
        frozen = self._frozen()
        differences = []
        if lacking := _uncovered(adapter if is_adapter else whole, {*matching, *frozen}):
            differences.append(f"the job's model lacks {_names(lacking)}, which the trainer's has")
        if unknown := [name for name in given if name not in known]:
            differences.append(f"the trainer's model lacks {_names(unknown)}, which the job's has")
        if differences and self._options.strict:
            raise Error(f"{differences[0]}. To exchange only what both have, patch with load_state_dict_strict=False")
        for name in (matching.keys() - frozen).intersection(map(self._own_name, personal)):
            matching[name] = known[name]
        if is_adapter:
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(model, matching, self._adapter_name())
        else:
            model.load_state_dict(matching, strict=False)
        return differences

    def outgoing(self, names: Collection[str]) -> dict[str, Any]:
        """The trainer's tensors for those `names` of the job's model. Without names, all that it would exchange."""
        whole = self._model.state_dict()
        adapter = self._adapter()
        if not names:
            return {self._options.prefix + name: value for name, value in (adapter or whole).items()}
        tensors = whole | adapter
        frozen = self._frozen() if self._options.scope == "auto" else set()
        own_names = {name: self._own_name(name) for name in names}
        return {name: tensors[own] for name, own in own_names.items() if own in tensors and own not in frozen}

    def copy_trained(self) -> dict[str, Any]:
        """A copy of every tensor that training may have changed, whether it is exchanged or not."""
        frozen = self._frozen()
        return {
            name: value.to("cpu", copy=True)
            for name, value in self._model.state_dict().items()
            if name not in frozen and torch.is_tensor(value)
        }

    def put_back(self, trained: Mapping[str, Any]) -> None:
        """Load what `copy_trained` returned."""
        self._model.load_state_dict(trained, strict=False)

    def _own_name(self, name: str) -> str:
        return name.removeprefix(self._options.prefix)

    def _adapter(self) -> dict[str, Any]:
        """The adapter's tensors as PEFT would save them. Empty if there is none, or the scope is the whole model."""
        model = self._model
        if self._options.scope == "model" or not has_adapter(model):
            return {}
        from peft import get_peft_model_state_dict

        # To decide on the embeddings by itself, PEFT would call huggingface.co each time.
        return dict(get_peft_model_state_dict(model, adapter_name=self._adapter_name(), save_embedding_layers=False))

    def _adapter_name(self) -> str:
        names = list(self._model.peft_config)
        return "default" if "default" in names else str(names[0])

    def _is_adapter(self, given: Collection[str], adapter: Collection[str], whole: Collection[str]) -> bool:
        """Whether the job's model is taken for an adapter. With `auto`, it is unless it has the state dict's names."""
        if not adapter or self._options.scope == "adapter":
            return bool(adapter)
        return any(name in adapter and name not in whole for name in given) or not any(name in whole for name in given)

    def _frozen(self) -> set[str]:
        """The base model of an adapter. Other models have none, since a script may freeze and thaw their layers."""
        model = self._model
        if not has_adapter(model):
            return set()
        trainable = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
        buffers = {id(buffer) for buffer in model.buffers()}
        tensors = model.state_dict(keep_vars=True)  # which has the parts of quantized weights too
        return {name for name, value in tensors.items() if id(value) not in trainable and id(value) not in buffers}


def _uncovered(tensors: Mapping[str, Any], covered: Collection[str]) -> list[str]:
    """The names that are not `covered`. One name of a tied tensor covers its others, as in a model's files."""
    places = {value.data_ptr() for name, value in tensors.items() if name in covered and torch.is_tensor(value)}
    return [
        name
        for name, value in tensors.items()
        if name not in covered and not (torch.is_tensor(value) and value.data_ptr() in places)
    ]


def _names(names: Collection[str]) -> str:
    return listing([repr(name) for name in names], limit=3)
