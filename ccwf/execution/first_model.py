"""The model that a job starts from."""

import operator
import re
from importlib import import_module
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from ..errors import Error, listing, suggest
from ..tables.site import SiteTables
from ..tensors.entries import mark_buffers, matcher
from ..tensors.model_files import read_entries
from ..tensors.packed import Packed, Weights, mark_constants, pack
from ..workflow.context import Context
from ..workflow.source_scan import MODEL_FILES
from .loaded_job import LoadedJob

_POSITION = re.compile(r"(arr_)?[0-9]+")  # the name of a list's tensor, here or in a file of numpy.savez


def load_first_model(job: LoadedJob, ctx: Context, tables: SiteTables) -> object:
    """What job.yaml's `model` names: the content of a file, or whatever a function returns."""
    source = job.model
    if source is None:
        raise Error("the workflow needs a model to start from, but job.yaml has no `model`")
    if not source.lower().endswith(MODEL_FILES):
        module, _, name = source.partition(":")
        return operator.attrgetter(name)(import_module(module))(ctx)
    if "{data}" in source and ctx.data is None:
        raise tables.no_data(f"the model is {source}{', which weights.local has every site read' * bool(job.local)}")
    path = job.folder / source.replace("{site}", ctx.site).replace("{data}", str(ctx.data))
    if job.local and not path.exists():
        raise Error(
            f"this site has no model file {source}. Every site needs one, since it takes the first values of the "
            "tensors in weights.local from its own: they are never sent. Only the starting site's other tensors count"
        )
    return read_entries(path, warn=ctx._warn)


def frozen_parameters(model: Any) -> list[str]:
    """The names of a PyTorch module's parameters that need no gradient. Any other kind of model has none."""
    named = model.named_parameters() if callable(getattr(model, "named_parameters", None)) else ()
    return [name for name, parameter in named if not getattr(parameter, "requires_grad", True)]


def pack_first_model(weights: object, job: LoadedJob, ctx: Context) -> Packed:
    """Its order, ties, buffers and constants are noted now, and travel with it from here on."""
    model = mark_constants(pack(weights))
    tensors = model.layout.tensors
    if not tensors:
        raise Error(f"the model {job.model or 'that the executor gave'} has no tensors")
    names = [tensor.name for tensor in tensors]
    for pattern in job.buffers:
        if not any(map(matcher([pattern]), names)):
            hint = suggest(pattern, names) or f" Its first is {names[0]!r}."
            raise Error(f"weights.buffers has the pattern {pattern!r}, which matches no tensor of the model.{hint}")
    views = model.views()
    for name in [tensor.name for tensor in tensors if tensor.non_finite and np.isnan(views[tensor.name]).any()][:10]:
        ctx._warn(f"tensor {name!r} of the first model holds NaN, which is kept as a constant")
    patterns = job.buffers
    if not (patterns or any(tensor.buffer for tensor in tensors)) and (patterns := _moving_statistics(views)):
        ctx._warn(
            f"the model's tensors have numbers for names. {listing(patterns)} look like BatchNorm's moving statistics,"
            " and are taken for buffers. Name the buffers in job.yaml's weights.buffers to settle it"
        )
    return model.described_as(mark_buffers(tensors, matcher(patterns)))


def _moving_statistics(arrays: Weights) -> tuple[str, ...]:
    """The tensors that may be a BatchNorm layer's mean and variance, in a network that came as a list.

    PyTorch and Keras list a layer's scale and offset (or one of them), its mean and its variance as vectors of one
    length. So a variance is a vector without negative numbers that follows two others. When in doubt this takes too
    many: a parameter that is taken for a buffer still gets the sites' mean, but momentum on a variance ruins a model.
    """
    if not all(map(_POSITION.fullmatch, arrays)) or all(array.ndim < 2 for array in arrays.values()):
        return ()
    found: list[str] = []
    for shape, group in groupby(arrays, key=lambda name: arrays[name].shape):
        if len(shape) == 1:
            for mean, variance in pairwise(list(group)[1:]):
                if arrays[variance].any() and (arrays[variance] >= 0).all():
                    found += [mean, variance]
    return tuple(dict.fromkeys(found))
