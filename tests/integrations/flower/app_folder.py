"""A Flower app's folder and its .fab, for tests that only read them."""

import hashlib
import zipfile

from tests.job.folder import Folder

CONFIG = (
    'num-server-rounds = 3\nlr = 0.01\nmodel = "1.9"\nshuffle = true\n[tool.flwr.app.config.server]\nstrategy = "avg"'
)
PYPROJECT = """\
[project]
name = "demo"
version = "1.0.0"
dependencies = [{dependencies}]

[tool.flwr.app]
publisher = "someone"
{app}

[tool.flwr.app.components]
serverapp = "{serverapp}"
clientapp = "demo.client_app:app"

[tool.flwr.app.config]
{config}

{more}
"""


class AppFolder(Folder):
    def __init__(self, path):
        super().__init__(path)
        self.add("demo/__init__.py")
        self.add("demo/server_app.py", "from flwr.serverapp import ServerApp\napp = ServerApp()\n")
        self.add("demo/client_app.py", "from flwr.clientapp import ClientApp\napp = ClientApp()\n")
        self.write()

    def add(self, name, text=""):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)
        return self

    def write(self, config=CONFIG, app="", more="", serverapp="demo.server_app:app", dependencies=""):
        text = PYPROJECT.format(config=config, app=app, more=more, serverapp=serverapp, dependencies=dependencies)
        return self.add("pyproject.toml", text)

    def files(self):
        paths = sorted(path for path in self.path.rglob("*") if path.is_file())
        return {path.relative_to(self.path).as_posix(): path.read_bytes() for path in paths}


def write_fab(path, files, listed=None, compression=zipfile.ZIP_DEFLATED):
    """Write `files` as `flwr build` does. The manifest describes `listed`, by default the same files."""
    listed = files if listed is None else listed
    lines = [f"{name},{hashlib.sha256(data).hexdigest()},{8 * len(data)}" for name, data in listed.items()]
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
        archive.writestr(".info/CONTENT", "\n".join(lines))
    return path
