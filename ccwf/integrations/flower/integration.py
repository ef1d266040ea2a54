"""What the rest of ccwf sees of this package. Every `ccwf check` imports this module, so it imports the others late."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import ConfigError, Error
from ...job.integration import Integration
from .file_names import PRINTED

if TYPE_CHECKING:
    from ...config.tree import Findings
    from ...job.spec import JobSpec

PYPROJECT = "pyproject.toml"
# A line that begins [tool.flwr.app] or a key within it, or [tool.flwr], once its blanks and quotes are removed.
_APP_TABLE = r"(?m)^\[?tool\.flwr(\.app[.\]=]|\])"


class Flower(Integration):
    """The integration for Flower: an app's folder, whose pyproject.toml has [tool.flwr.app], or its .fab."""

    name = "flower"
    job_files = (PYPROJECT,)
    job_file_title = f"a Flower app's {PYPROJECT}"
    archive_suffix = ".fab"
    can_bring_classes = False
    first_site_is_special = True
    why_no_starting_model = "a Flower app's ServerApp makes its own first model. Have it load one from a file"
    why_no_resume = "a Flower app's ServerApp cannot be restored once it has ended. Run the app again"
    why_no_stop = "only a Flower app's ServerApp decides when its training ends. Let it finish, or abort the job"
    printed_file = PRINTED

    def is_job_file(self, contents: bytes) -> bool:
        """The file is not parsed: one with a mistake in it is still meant as an app, and `load` names the mistake."""
        text = contents.decode(json.detect_encoding(contents[:3]), errors="replace").replace("\r", "\n")
        return re.search(_APP_TABLE, re.sub(r"[ \t\"']+", "", text)) is not None

    def advice(self, folder: Path) -> str:
        if fabs := sorted(folder.glob(f"*{self.archive_suffix}")):
            return f"Did you mean {str(fabs[0])!r}?"
        return f"Its {PYPROJECT} has no table [tool.flwr.app]." if (folder / PYPROJECT).exists() else ""

    def unpack(self, archive: Path) -> Path:
        from .fab import folder_of

        return folder_of(archive)

    def load(
        self, job_file: Path, overrides: Mapping[str, str], sites: int | Sequence[str] | None, findings: Findings
    ) -> JobSpec:
        from .load import load_app

        return load_app(job_file, overrides, sites, findings)

    def exclusions(self, folder: Path) -> Callable[[str], str | None]:
        """The app's `fab-include` and `fab-exclude`. As in Flower, neither can leave out its pyproject.toml."""
        from ...config.tree import Findings
        from ...job.files.ignore_files import Patterns
        from .project import read_project

        try:
            project = read_project(folder / PYPROJECT, Findings())
        except ConfigError:  # `load` reports every fault
            return super().exclusions(folder)
        include = Patterns(project.include, project.place.source)
        exclude = Patterns(project.exclude, project.place.source)
        has_exceptions = any(pattern.startswith("!") for pattern in project.exclude)

        def reason(name: str) -> str | None:
            is_directory = name.endswith("/")
            if name == PYPROJECT or (is_directory and has_exceptions):
                return None
            if exclude.lists(name):
                return "listed in fab-exclude"
            return (
                "not listed in fab-include" if project.include and not (is_directory or include.lists(name)) else None
            )

        return reason

    def check_can_simulate(self) -> None:
        from ...execution.requirements import check_requirements
        from .load import REQUIRES

        try:
            check_requirements(REQUIRES)
        except Error as error:
            raise ConfigError(f"{error}.") from None

    def cautions(self, overrides: Mapping[str, str], sites: Sequence[str] | None) -> list[str]:
        from .settings import HOST, as_text

        host = as_text(overrides[HOST]) if HOST in overrides else sites[0] if sites else "the job's first site"
        return [
            f"This is a Flower app. Its ServerApp runs at {host}, the host.",
            "The host sees every site's updates and metrics, and all else that a ClientApp replies.",
            "What the app writes and prints at the host goes to the submitter.",
            "The job never counts as secure, whatever mods the app has.",
        ]


INTEGRATION = Flower()
