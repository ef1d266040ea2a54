"""A job's values as TensorBoard's event files: `<job name>-<start of its id>/`, with a folder in it for each site."""

import math
import os
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ..console.text import label
from ..errors import ConfigError
from ..options import option
from ..report.recorded_result import RecordedResult
from .tracked_values import TWICE, Tracker, Values

_FILES = "events.out.tfevents.*.ccwf"  # any other file in a run's folder is left alone
_NAME_BYTES = 200  # of a job's name in its folder's


class TensorBoardFiles(Tracker):
    """The event files below one directory. It is not made until there is a value, since it may be in a workspace."""

    package = "tensorboard"

    def __init__(self, directory: str) -> None:
        if "://" in directory:
            raise ConfigError(f"{option('--tensorboard')} takes a folder on this machine, and not an address.")
        self._directory = Path(os.path.expanduser(directory)).absolute()  # noqa: PTH111 (Path's can raise)
        nearest = next(path for path in (self._directory, *self._directory.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise ConfigError(f"{option('--tensorboard')}: {nearest} is not a folder that you can write to.")
        super().__init__(f"TensorBoard's folder {label(str(self._directory), 200)}")
        self._files: dict[str | None, Path] = {}  # that this process has begun

    def _as_stored(self, values: Values) -> Values:
        numbers = (number if math.isfinite(number) else math.nan for number in array("f", values.values()))
        return dict(zip(values, numbers, strict=True))

    def _read(self, result: RecordedResult, on_progress: Callable[[], None]) -> dict[str | None, Values]:
        self._files.clear()  # an earlier file may end in half a record, after which nothing would be read
        top = self._folder(result, None)
        runs: dict[str | None, Values] = {}
        for path in (*top.glob(_FILES), *top.glob(f"*/{_FILES}")):
            values = runs.setdefault(None if path.parent == top else unquote(path.parent.name), {})
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    key = (value.tag, event.step)
                    values[key] = TWICE if key in values else value.simple_value
                on_progress()
        return runs

    def _append(self, result: RecordedResult, site: str | None, values: Values) -> None:
        now = time.time()
        events = [
            Event(wall_time=now, step=step, summary=Summary(value=[Summary.Value(tag=name, simple_value=value)]))
            for (name, step), value in values.items()
        ]
        if site not in self._files:
            folder = self._folder(result, site)
            folder.mkdir(parents=True, exist_ok=True)
            self._files[site] = folder / _FILES.replace("*", f"{now:.6f}.{os.getpid()}")
            events.insert(0, Event(wall_time=now, file_version="brain.Event:2"))
        with self._files[site].open("ab") as file:  # and closed again, since there may be thousands of sites
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())

    def _remove(self, result: RecordedResult, site: str | None) -> None:
        self._files.pop(site, None)
        for path in self._folder(result, site).glob(_FILES):
            path.unlink()

    def _describe(self, result: RecordedResult, on_progress: Callable[[], None]) -> None:
        """Do nothing, since only numbers are written."""

    def _folder(self, result: RecordedResult, site: str | None) -> Path:
        name = _as_folder_name(result.name).encode()[:_NAME_BYTES].decode(errors="ignore")
        top = self._directory / f"{name}-{_as_folder_name(result.job_id[:8])}"
        return top if site is None else top / _as_folder_name(site)


def _as_folder_name(text: str) -> str:
    """`text` as one part of a path. All but letters, digits and a few signs is written as in a URL, such as `%2F`."""
    name = "".join(
        letter if letter.isalnum() or letter in "-_.@ " else "".join(f"%{byte:02X}" for byte in _utf8(letter))
        for letter in text
    )
    return f"%2E{name[1:]}" if name.startswith(".") else name or "%"


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
