"""The handle by which workflows pass weights around."""

from collections.abc import Mapping
from typing import Any

from .frozen.replacing import parameters_of, replaced
from .packed import Source, Weights, pack


class Model:
    """A model's weights, which never change. A model from a peer stays at that peer until its values are needed."""

    __slots__ = ("_is_best", "_source")

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._source: Source = pack(weights)
        # Whether a site scores it with the local tensors that it had at the job's `best` round, and not its latest.
        self._is_best = False

    @property
    def nbytes(self) -> int:
        """The size of its values, which is known without fetching them."""
        return self._source.layout.nbytes

    async def weights(self) -> Weights:
        """A copy of the values, for the caller to keep or change."""
        return (await self._source.load()).copy()

    async def parameters(self) -> Weights:
        """The tensors that a gradient can change, read-only: floats that are no buffers, and of tied ones the first."""
        return parameters_of(await self._source.load())

    async def replace(self, parameters: Mapping[str, Any]) -> "Model":
        """A model with new values for some of the `parameters`, in their dtypes. Tied tensors stay tied.

        The rest is treated like the tensors that an update leaves out: a site fetches and stores it only once.
        """
        import asyncio  # late, since a job's code loads this module and has no loop

        return model_of(await asyncio.to_thread(replaced, await self._source.load(), parameters))

    def __repr__(self) -> str:
        layout = self._source.layout
        return f"<Model of {len(layout.tensors)} tensors, {layout.nbytes} bytes>"


def model_of(source: Source, *, is_best: bool = False) -> Model:
    model = Model.__new__(Model)
    model._source = source
    model._is_best = is_best
    return model


def source_of(model: Model | Mapping[str, Any]) -> Source:
    return model._source if isinstance(model, Model) else pack(model)
