"""The digest by which the sites of a secure job name a model, whether or not they hold it in two parts."""

import hashlib
import weakref

from blake3 import blake3

from ...codec import encode
from ..packed import Packed
from .split_model import parts_of

_OF_TENSORS: weakref.WeakKeyDictionary[Packed, dict[str, bytes]] = weakref.WeakKeyDictionary()


def content_digest(model: Packed) -> bytes:
    """The digest of a model's description and of each tensor's bytes. A model, or a frozen part, is read only once."""
    digests: dict[str, bytes] = {}
    for part in parts_of(model):
        digests |= _digests_of_tensors(part)
    tensors = [(tensor._replace(unchanged=False), digests[tensor.name]) for tensor in model.layout.tensors]
    return hashlib.sha256(encode(tensors)).digest()


def _digests_of_tensors(part: Packed) -> dict[str, bytes]:
    if (digests := _OF_TENSORS.get(part)) is None:
        data = part.data.data
        digests = {}
        for tensor in part.layout.tensors:
            start = part.layout.offsets[tensor.name]
            digests[tensor.name] = blake3(data[start : start + tensor.nbytes]).digest()
        _OF_TENSORS[part] = digests
    return digests
