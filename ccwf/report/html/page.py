"""Writing report.html: one file, which carries Plotly and may load nothing."""

import hashlib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...disk import replacing
from ...errors import Error
from ...logs import log
from ..paths import FILE_NAME, REPORT_NAME
from ..recorded_result import RecordedResult
from ..studies.as_csv import write_tables
from ..studies.load import studies_of
from .markup import element
from .sections import sections

# The policy allows inline styles and data: images only because Plotly styles its elements and paints heat maps so.
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'nonce-{nonce}'; \
style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
{title}
<style>{style}</style>
<main>
{body}
<noscript><p class="note">The figures need JavaScript.</p></noscript>
</main>
"""


def write_report(result: RecordedResult, directory: Path) -> Path:
    """Write report.html and the CSV files of any studies in `directory`, and return the page's path."""
    write_tables(studies_of(result).shown, directory)
    try:
        body = "\n".join(filter(None, sections(result)))
    except (ValueError, OverflowError, OSError) as error:  # a time or a count that is out of all range
        raise Error(f"{directory / FILE_NAME} is damaged, or is not a ccwf result: {error!r}") from None
    return write_page(result.name, body, directory / REPORT_NAME)


def write_page(title: str, body: str, path: Path) -> Path:
    """Write a page with that HTML in it, and return its `path`. A file there that ccwf did not write is kept."""
    # The nonce is the body's hash, which no text within the body can contain. A random one would give the same result
    # other bytes each time, and a download would take a report that was made again for one that the user had changed.
    nonce = hashlib.sha256(body.encode()).hexdigest()
    try:
        if path.exists() and not _is_ours(path):
            raise Error(f"{path} is not a report of ccwf's. Move it away, and run `ccwf report`.")
        style = Path(__file__).with_suffix(".css").read_text("utf-8")
        with replacing(path) as partial, partial.open("wb") as file:
            file.write(_HEAD.format(nonce=nonce, title=element("title", title), style=style, body=body).encode())
            for script in (plotly_script(), Path(__file__).with_suffix(".js")) if "<figure>" in body else ():
                file.writelines([f'<script nonce="{nonce}">'.encode(), script.read_bytes(), b"</script>\n"])
    except OSError as error:
        raise Error(f"cannot write {path}: {error}") from None
    return path


def leave_report(document: dict[str, Any], directory: Path, outputs_in: Path | None = None) -> None:
    """Write the report if that can be done. It can be made again from result.json, so it never fails a job.

    `outputs_in` is the folder that has the job's `outputs/`, if `directory` does not.
    """
    try:
        write_report(RecordedResult._from_document(document, outputs_in or directory), directory)
    except Exception as error:
        log.warning("No report was written: %s", error)
        with suppress(OSError):  # remove an earlier attempt's report, which would pass for this one's
            if _is_ours(path := directory / REPORT_NAME):
                path.unlink()


def _is_ours(path: Path) -> bool:
    """Whether the file begins as every report does."""
    start = _HEAD.partition("{nonce}")[0].encode()
    with path.open("rb") as file:
        return file.read(len(start)) == start


def plotly_script() -> Path:
    """The path of Plotly's script. The package is not imported, which would take longer than the whole report."""
    if not (spec := find_spec("plotly")) or not spec.origin:
        raise Error("the report's figures need the package plotly. Install it, and run `ccwf report`.")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"
