import json

import pytest
import yaml

from tests.cli.inline import ccwf
from tests.kit.conftest import Federation


class Owner:
    """The owner of the site `a` of a provisioned project, at its console. No daemon runs."""

    def __init__(self, folder):
        self.project = Federation(folder)
        self.project.provision()
        self.kit = self.project.out / "a"

    def configure(self, **settings):
        (self.kit / "settings.yaml").write_text(yaml.safe_dump(settings))

    def says(self, line, code=0):
        return ccwf("owner", self.kit, "-c", line, code=code).output

    def asks(self, line, code=0):
        return json.loads(ccwf("owner", self.kit, "--json", "-c", line, code=code).stdout)


@pytest.fixture
def owner(tmp_path):
    return Owner(tmp_path / "project")
