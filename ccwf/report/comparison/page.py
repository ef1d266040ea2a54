"""Writing the page that compares runs."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import Error
from ..html.page import write_page
from ..paths import FILE_NAME
from .runs import load_runs
from .sections import sections, title_of


def write_comparison(folders: Sequence[Path], path: Path) -> Path:
    """Compare the results in `folders`, and return the page's `path`."""
    try:
        runs = load_runs(folders)
        body = "\n".join(filter(None, sections(runs)))
    except (ValueError, OverflowError) as error:  # a time or a count that is out of all range
        raise Error(f"one of the runs' {FILE_NAME} is damaged, or is not a ccwf result: {error!r}") from None
    return write_page(title_of(runs), body, path)
