"""A job as it would be sent: its bundle, what `submit` refuses in it, and the list that `ccwf check` prints."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...errors import ConfigError, escaped, listing
from ..load import load_job
from ..locate import job_file
from ..spec import JobSpec
from .bundle import Bundle, bundle_of, files_of, make_bundle
from .folder import IGNORE_FILE, Selection, choose_files
from .ignore_files import line_that_includes
from .left_out import check_nothing_needed_is_left_out
from .private_files import HEAD_BYTES, WEIGHTS, data_kind

MAX_LISTED = 20  # paths under one heading, beyond which they are grouped


class Shipment(NamedTuple):
    """A job folder's bundle, with the choices that made it."""

    selection: Selection
    bundle: Bundle

    @classmethod
    def of(cls, folder: Path, overrides: Mapping[str, str]) -> "Shipment":
        """Pack a job that has passed `load_job`. Raises a ConfigError if it holds a key or needs what is left out."""
        selection = choose_files(folder)
        bundle = bundle_of(selection)
        check_nothing_needed_is_left_out(selection, bundle, overrides)
        return cls(selection, bundle)

    def refusals(self) -> list[str]:
        """Why `submit` does not send the job: a line for each kind of file that may be private, and one of advice."""
        refused = self._refused()
        if not refused:
            return []
        lines = [
            f"submit refuses {listing(_grouped(names), MAX_LISTED)}: the server and every site would read "
            f"what looks like {kind}."
            for kind, names in refused.items()
        ]
        # Users copy the example without a thought. So of several files, it names only a model, and never data.
        names = refused.get(WEIGHTS) or list(chain(*refused.values()))
        example = line_that_includes(names[0]) if WEIGHTS in refused or len(names) == 1 else "!PATH"
        lines.append(f"List such a file in {IGNORE_FILE} to keep it here, or send it with a line such as '{example}'.")
        return [escaped(line) for line in lines]

    def _refused(self) -> dict[str, list[str]]:
        """The files that no `!pattern` lets in, by the kind of private file that they look like."""
        by_kind = defaultdict(list)
        for name, (_, contents) in files_of(self.bundle.data).items():
            target = (self.selection.folder / name).resolve().name  # which differs for a link
            kind = data_kind(name, bytes(contents[:HEAD_BYTES])) or data_kind(target, b"")
            if kind and not any(rule.matches(name) for rule in self.selection.included):
                by_kind[kind].append(name)
        return by_kind

    def contents(self, whole: bool) -> Iterator[str]:
        """Lines that say what travels, what is refused and what is left out. Unless `whole`, long lists are grouped."""
        refused = self._refused()
        files = dict(self.selection.files)
        for name in chain(*refused.values()):
            del files[name]
        size = sum(status.st_size for status in files.values())
        amount = f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{math.ceil(size / 2**10):,} KiB"
        headings = {f"travels to the server and every site ({amount})": list(files)}
        for link, target in self.selection.outer_links.items():
            if linked := [name for name in files if name == link or (link.endswith("/") and name.startswith(link))]:
                headings[escaped(f"of these, brought in by a link to {target}")] = linked
        headings |= {f"refused by submit ({kind})": names for kind, names in refused.items()}
        for name, reason in self.selection.left_out.items():
            headings.setdefault(f"left out ({reason})", []).append(name)
        for heading, names in headings.items():
            yield f"{heading}:"
            shown = sorted(names) if whole else _grouped(names)
            yield from (f"  {escaped(name)}" for name in (shown if whole else shown[:MAX_LISTED]))
            if not whole and len(shown) > MAX_LISTED:
                yield f"  and {len(shown) - MAX_LISTED:,} more, which -v lists"


def check_and_pack(
    folder: Path, overrides: Mapping[str, str], sites: int | Sequence[str] | None = None
) -> tuple[JobSpec, Shipment]:
    """Read the job and pack it. Raises one ConfigError for the faults of its configuration, its code and its files."""
    folder = job_file(folder).parent
    try:
        spec = load_job(folder, overrides, sites)
    except ConfigError as in_job:
        try:
            make_bundle(folder.resolve())
        except ConfigError as in_files:
            raise ConfigError(*in_job.faults, *in_files.faults) from None
        raise
    return spec, Shipment.of(spec.folder, overrides)


def _grouped(names: Iterable[str]) -> list[str]:
    """A line for each path. While those are too many, the largest group becomes one, as `scans/*.png (900 files)`."""
    groups = defaultdict(list)
    for name in names:
        top, _, below = name.removesuffix("/").partition("/")
        ending = "/" if name.endswith("/") else PurePosixPath(name).suffix
        if not below:
            pattern = f"*{ending}"
        elif "/" in below:
            pattern = f"{top}/**/*{ending}"
        else:
            pattern = f"{top}/*{ending}"
        groups[pattern].append(name)
    count = sum(map(len, groups.values()))
    lines = []
    for pattern, members in sorted(groups.items(), key=lambda group: -len(group[1])):
        if count > MAX_LISTED and len(members) > 1:
            lines.append(f"{pattern} ({len(members):,} {'directories' if pattern.endswith('/') else 'files'})")
            count -= len(members) - 1
        else:
            lines += members
    return sorted(lines)
