"""`ccwf.client.output`, a script's `ctx.output`."""

import os
from pathlib import Path

from ..workflow.site_files import path_to_write
from .api import init


def output(name: str | os.PathLike[str]) -> Path:
    """A path for a file of this site's, exactly as `ctx.output` gives it. Every rank may call it."""
    return path_to_write(Path(os.fsdecode(init().setting.workdir)), name)
