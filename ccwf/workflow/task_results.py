"""The outputs of earlier workflows, as a job's functions read them."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import listing, shareable
from ..tensors.packed import Packed
from ..trust.credentials import SERVER
from .output_codec import unpack_output
from .output_files import OutputFiles


class ResultsOfTask(Mapping[str, Any]):
    """One task's `ctx.results`. It copies an output when the task first reads it."""

    def __init__(self, site: str, outputs: Mapping[str, Packed | None]) -> None:
        self._site = site
        self._outputs = outputs
        self._copies: dict[str, Any] = {}

    def __getitem__(self, workflow: str) -> Any:
        if workflow not in self._copies:
            if (packed := self._outputs.get(workflow)) is None:
                raise self._missing(workflow)
            value = unpack_output(packed, writable=True).value
            is_files = isinstance(value, OutputFiles)
            self._copies[workflow] = {path: bytes(data) for path, data in value.items()} if is_files else value
        return self._copies[workflow]

    def __contains__(self, workflow: object) -> bool:
        return workflow in self._outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"<the outputs of {list(self._outputs)}>"

    def _missing(self, workflow: object) -> KeyError:
        if self._site == SERVER:
            return shareable(KeyError("ctx.results is empty at the server, which may see no output"))
        known = f"it has {listing(list(self._outputs))}" if self._outputs else "no earlier workflow has committed one"
        return shareable(
            KeyError(f"ctx.results has no output of {workflow!r:.80}: {known}"), f"ctx.results lacks an output: {known}"
        )
