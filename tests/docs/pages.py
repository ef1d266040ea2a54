"""The manual's pages, and their fenced blocks."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from tests.end_to_end.harness import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
JOB_READMES = sorted([*ROOT.glob("jobs/*/README.md"), *ROOT.glob("ccwf/templates/*/README.md")])
_BLOCK = re.compile(
    r"^(?: *<!-- not run: (?P<excuse>[^\n]+) -->\n)?(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n"
    r"(?P<text>.*?)^(?P=indent)(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
_FILE = re.compile(r"# (?P<partial>in )?(?P<path>[\w@./-]+\.(?:py|ya?ml))\n")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    excuse: str | None
    """Why it is not run."""

    @property
    def file(self):
        """The path that its first line names, and whether the block is only a part of that file."""
        return (Path(found["path"]), bool(found["partial"])) if (found := _FILE.match(self.text)) else None


def blocks(page):
    source = page.read_text()
    for found in _BLOCK.finditer(source):
        line = source.count("\n", 0, found.start("fence")) + 1
        text = re.sub(f"(?m)^{found['indent']}", "", found["text"])
        # A drawing is the one kind of block that needs no excuse.
        excuse = found["excuse"] or ("a diagram" if not found["language"] and "+---" in text else None)
        yield Block(f"{page.name}:{line}", found["language"], text, excuse)


def prose(page):
    return _BLOCK.sub("", page.read_text())


def ccwf_commands(text):
    """The arguments of each `ccwf` command in shell text, without comments, redirections and a closing `&`."""
    for found in re.finditer(r"(?m)(?:^|^\$ |&& |\$\(|^ExecStart=\S*/)ccwf (.*)", text.replace("\\\n", " ")):
        yield shlex.split(re.split(r" [&|<>]|\)$", found[1])[0], comments=True)
