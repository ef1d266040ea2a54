"""Writing a result in an executor's own formats, in a short process. As a module, this is that process.

It is started as the site's executors are, since their interpreter is the one that has the libraries. But it runs none
of the job's functions or scripts. So it may write to the site's folder of models, which a confined executor may not.
"""

import os
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from ..codec import decode, encode
from ..errors import Error, describe
from ..job.load import load_for_engine
from ..sandbox.settings import ExecutorSettings, JobFolders
from ..sandbox.trial import try_command
from ..storage.receipts import model_path
from ..wire.framing import fill_from, frame, read_frame


class Export(Struct, frozen=True, kw_only=True):
    """A request to write one result, whose safetensors file exists, in further formats beside that file."""

    code: str
    overrides: dict[str, str]
    sites: tuple[str, ...]
    site: str
    folder: str
    """The folder that holds `models`."""
    result: str
    remove: bool = False
    """Whether those further files are to be removed instead."""

    @property
    def model_file(self) -> Path:
        return model_path(Path(self.folder), self.result)


def export_apart(export: Export, settings: ExecutorSettings) -> None:
    """Blocks until it is done. The cause of a failure goes to this process's output, and so to the job's log."""
    folders = JobFolders(code=Path(export.code), work=export.model_file.parent)
    command = try_command(settings, folders, os.environ).command
    ours, theirs = socket.socketpair()
    with ours, theirs, command.start(["-m", __name__], theirs) as process:
        theirs.close()
        with suppress(OSError):  # its exit code says that it failed
            ours.sendall(frame(encode(export)))
        if process.wait() != 0:
            raise Error(f"cannot write the {export.result} model in the job's own formats. The site's log says why")


def _main(channel: socket.socket) -> None:
    from ..tensors.model_files import read_model

    export: Export = decode(read_frame(partial(fill_from, channel)), Export)
    try:
        # Whoever asks for this has loaded the job already, and so has allowed whatever classes it brings.
        spec = load_for_engine(Path(export.code), export.overrides, export.sites, allow_own_classes=True)
        if spec.executor is not None:
            weights = None if export.remove else read_model(export.model_file)
            spec.executor._export(export.site, export.result, weights, export.model_file.parent)
    except (Error, OSError) as error:
        sys.exit(describe(error))


if __name__ == "__main__":
    _main(socket.socket(fileno=int(sys.argv.pop())))
