"""The outputs of earlier workflows on their way to `ctx.results`. Each crosses to a process only once.

That rests on this: the output of a workflow that has ended changes only by a resume, which starts new processes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..errors import listing, shareable
from ..tensors.packed import Packed
from ..trust.credentials import SERVER
from ..workflow.output_codec import unpack_output
from ..workflow.output_files import OutputFiles
from .calls import Call


class SentOutputs:
    """The engine's record of the outputs that one process has been given."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def leave_out(self, calls: Sequence[Call]) -> list[Call]:
        """The calls of one request, with None for each output that the process has, or that an earlier call brings."""
        given = set(self._names)
        shortened = []
        for call in calls:
            if call.outputs:
                call = call._replace(
                    outputs={name: None if name in given else out for name, out in call.outputs.items()}
                )
                given.update(call.outputs)
            shortened.append(call)
        return shortened

    def note(self, calls: Sequence[Call]) -> None:
        """The process has answered that request."""
        self._names.update(name for call in calls for name in call.outputs)


class KeptOutputs:
    """The outputs that this process has been given. They need no copy, since the engine holds on to their memory."""

    def __init__(self) -> None:
        self._outputs: dict[str, Packed] = {}

    def complete(self, call: Call) -> Call:
        """Undo `SentOutputs.leave_out`. Give this each call of a request in order, whether or not it will be run."""
        if not call.outputs:
            return call
        self._outputs |= {name: output for name, output in call.outputs.items() if output is not None}
        return call._replace(outputs={name: self._outputs[name] for name in call.outputs})


class ResultsOfTask(Mapping[str, Any]):
    """One task's `ctx.results`. It copies an output when the task first reads it."""

    def __init__(self, call: Call) -> None:
        self._site = call.site
        self._outputs = call.outputs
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
