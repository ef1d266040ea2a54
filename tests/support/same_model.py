"""Comparing the models of two runs, whose files differ in the job id that their metadata names."""

import hashlib


def tensor_digest(weights):
    """Equal for models with the same names in the same order, and the same dtypes, shapes and bytes."""
    digest = hashlib.sha256()
    for name, value in weights.items():
        digest.update(repr((name, value.dtype.name, value.shape)).encode() + value.tobytes())
    return digest.hexdigest()


def model_digests(result):
    """Of a `JobResult`'s `last` and `best`, where it has them."""
    return {which: tensor_digest(result.model(which)) for which in ("last", "best") if result.models[which]}
