import pytest

from ccwf.kit.kit import open_kit
from ccwf.kit.provision import provision
from ccwf.kit.roster import Roster

PROJECT = """\
name: hearts
participants:
  - {name: hub, type: server, host: hub.example.org, port: 8002}
  - {name: a, type: site, org: north}
  - {name: b, type: site, org: south}
  - {name: lead@example.org, type: admin, org: north, role: lead}
"""


class Federation:
    """A project file and the folder that it is provisioned into."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.file = folder / "project.yml"
        self.out = folder / "kits"
        self.file.write_text(PROJECT)

    def edit(self, old, new):
        assert old in self.file.read_text()
        self.file.write_text(self.file.read_text().replace(old, new))

    def add(self, participant):
        self.file.write_text(f"{self.file.read_text()}  - {participant}\n")

    def provision(self, **options):
        return "\n".join(provision(self.file, self.out, **options))

    def open(self, name, kind="site"):
        return open_kit(self.out / name, kind)

    def roster(self):
        return Roster.watch(self.open("hub", "server"))

    def files(self):
        return {path: path.read_bytes() for path in self.out.rglob("*") if path.is_file()}


@pytest.fixture
def hearts(tmp_path):
    federation = Federation(tmp_path)
    federation.provision()
    return federation


@pytest.fixture
def other(tmp_path):
    """The same names under another root."""
    federation = Federation(tmp_path / "other")
    federation.provision()
    return federation
