"""What a process in the sandbox can reach, for sites that are laid out in awkward ways."""

import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import ccwf
from ccwf.kit.settings import SiteSettings
from ccwf.sandbox.commands import sandbox_command
from ccwf.sandbox.settings import JobFolders
from ccwf.sandbox.trial import try_command
from tests.sandbox import needs

pytestmark = needs.bubblewrap
PYTHON_PATHS = [sys.prefix, sys.base_prefix]
# add_key, request_key, keyctl and io_uring_setup
REFUSED_CALLS = {"x86_64": (248, 249, 250, 425), "aarch64": (217, 218, 219, 425)}
REACH = """
import errno, json, os, sys

def reach(path):
    try:
        open(path).close()
    except OSError:
        return "none"
    try:
        open(path, "a").close()
    except OSError:
        return "read"
    return "write"

def error_of(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]

def error_of_call(number):
    import ctypes
    ctypes.CDLL(None, use_errno=True).syscall(number, 0, 0, 0, 0, 0)
    return errno.errorcode.get(ctypes.get_errno())
"""


class Layout:
    """A site's folders, each of which holds a file `f`."""

    def __init__(self, root, kit="kit", state=None, data="data"):
        self.kit = root / kit
        self.state = root / (state or kit)
        self.data = root / data
        job = self.state / "jobs" / "this"
        self.folders = JobFolders(job / "code", job / "work", self.data)
        self.files = {
            "kit": self.kit,
            "state": self.state,
            "record": job,
            "other job": self.state / "jobs" / "other" / "work",
            "elsewhere": root / "elsewhere",
            **self.folders._asdict(),
        }
        for folder in self.files.values():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "f").touch()

    def settings(self, **more):
        return SiteSettings(sandbox=True, **more).for_executor([self.kit, self.state])

    def command(self, **more):
        return sandbox_command(self.settings(**more), self.folders, sys.executable, PYTHON_PATHS, {})

    def reach(self, command=None):
        paths = {name: str(folder / "f") for name, folder in self.files.items()}
        return evaluate(command or self.command(), f"{{name: reach(path) for name, path in {paths}.items()}}")


EXPECTED = {
    **dict.fromkeys(["kit", "state", "record", "other job", "elsewhere"], "none"),
    "code": "read",
    "data": "read",
    "work": "write",
}


def evaluate(command, expression, imports="os"):
    source = f"{REACH}\nimport {imports}\nos.write(int(sys.argv[1]), json.dumps(({expression})).encode())"
    ours, theirs = socket.socketpair()
    with ours, theirs, command.start(["-c", source], theirs) as process:
        assert process.wait() == 0
        return json.loads(ours.recv(2**16))


@pytest.mark.parametrize(
    "places",
    [
        {},
        {"state": "state"},
        {"data": "kit/data"},
        {"kit": "data/kit", "state": "data/deep/state"},
        {"kit": "data/a kit\\", "state": "state"},
        {"data": "kit/../data"},
    ],
    ids=str,
)
def test_only_the_jobs_own_folders_are_shown(tmp_path, places):
    assert Layout(tmp_path, **places).reach() == EXPECTED


def test_links_lead_to_the_data_and_not_to_the_kit(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "mounted").symlink_to("disk")
    (tmp_path / "data").symlink_to(tmp_path / "mounted")
    layout = Layout(tmp_path, kit="mounted/kit")
    (layout.data / "shortcut").symlink_to(layout.kit)
    layout.files |= {"linked": layout.data / "shortcut", "within": layout.data / "kit", "real": tmp_path / "disk/kit"}
    assert layout.reach() == EXPECTED | {"linked": "none", "within": "none", "real": "none"}


def test_jobs_and_keys_that_links_have_put_beside_the_data_are_covered(tmp_path):
    """As at a site whose kit is on a small disk."""
    (tmp_path / "data" / "jobs").mkdir(parents=True)
    (tmp_path / "data" / "keys").write_text("secret")
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit" / "jobs").symlink_to("../data/jobs")
    (tmp_path / "kit" / "keys.json").symlink_to("../data/keys")
    layout = Layout(tmp_path)
    layout.files["really"] = layout.data / "jobs" / "other" / "work"
    assert layout.reach() == EXPECTED | {"really": "none"}
    assert evaluate(layout.command(), f"reach('{layout.data}/keys')") == "none"


def test_a_kit_within_a_further_path_or_pythons_own_is_covered(tmp_path):
    layout = Layout(tmp_path, kit="shared/kit", state="environment/state")
    (tmp_path / "shared" / "f").touch()
    layout.files["further"] = tmp_path / "shared"
    settings = layout.settings(read_only=(str(tmp_path / "shared"),))
    needed = [*PYTHON_PATHS, str(tmp_path / "environment")]
    assert layout.reach(sandbox_command(settings, layout.folders, sys.executable, needed, {})) == EXPECTED | {
        "further": "read"
    }


def test_a_kit_that_is_mounted_a_second_time_within_the_data_is_covered(tmp_path):
    """As in a container that has /srv as /data, and /srv/kit as /kit."""
    layout = Layout(tmp_path, kit="data/kit")
    (tmp_path / "kit").mkdir()
    inner = (
        "import sys; from pathlib import Path; from tests.sandbox.test_what_is_shown import Layout, evaluate\n"
        f"layout = Layout(Path({str(tmp_path)!r}))\n"
        f'print(evaluate(layout.command(), \'reach("{layout.kit}/f"), reach("{layout.data}/f")\'))'
    )
    outer = ["bwrap", "--dev-bind", "/", "/", "--bind", layout.kit, tmp_path / "kit", sys.executable, "-c", inner]
    root = Path(__file__).parents[2]
    assert subprocess.check_output(outer, text=True, cwd=root) == "['none', 'read']\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("kit", "holds the site's keys"),
        ("kit/keys.json", "holds the site's keys"),
        ("kit/jobs/other", "or its jobs"),
        ("kit/sent", "or its jobs"),
        ("/", "of its own"),
        ("/proc/1", "of its own"),
    ],
)
def test_a_data_path_that_cannot_be_shown_safely_is_refused(tmp_path, data, words):
    layout = Layout(tmp_path)
    (layout.kit / "keys.json").touch()
    (layout.kit / "sent").mkdir()
    layout.folders = layout.folders._replace(data=tmp_path / data)
    with pytest.raises(ccwf.ConfigError, match=words):
        layout.command()


def test_a_further_path_must_exist_and_must_be_no_file_of_the_kit(tmp_path):
    layout = Layout(tmp_path)
    with pytest.raises(ccwf.ConfigError, match=r"read_only names .*/gone, which does not exist"):
        layout.command(read_only=(str(tmp_path / "gone"),))
    with pytest.raises(ccwf.ConfigError, match=r"would show .*/kit/f"):
        try_command(layout.settings(read_only=(str(layout.kit / "f"),)), layout.folders, os.environ)


def test_the_environment_holds_only_what_is_named_even_in_the_sandboxs_first_process(tmp_path):
    layout = Layout(tmp_path)
    environment = {**os.environ, "TOKEN": "not for jobs", "PASSED": "from the daemon"}
    settings = layout.settings(environment=("PASSED", "SET=a=b", "UNSET"))
    command = try_command(settings, layout.folders, environment).command
    variables, of_the_first = evaluate(command, "[dict(os.environ), open('/proc/1/environ').read()]")
    assert variables.keys() == {"PATH", "HOME", "LANG", "PWD", "PASSED", "SET"}
    assert (variables["PASSED"], variables["SET"]) == ("from the daemon", "a=b")
    assert "not for jobs" not in of_the_first


def test_it_has_no_privileges_no_terminal_and_a_machine_to_itself(tmp_path):
    facts = {
        "processes": "sorted(int(name) for name in os.listdir('/proc') if name.isdigit())",
        "interfaces": "[name for _, name in socket.if_nameindex() if name.startswith(('lo', 'e', 'w'))]",
        "own address": "socket.gethostbyname(socket.gethostname())",
        "session": "os.getsid(0)",
        "terminal": "error_of(lambda: open('/dev/tty'))",
        "capabilities": "[line.split()[1] for line in open('/proc/self/status') if line.startswith('CapEff')]",
        "passwords": "reach('/etc/shadow')",
        "writes": "[error_of(lambda: open(f'{at}/new', 'x')) for at in ('', '/usr', '/dev', '/tmp', '/dev/shm')]",
        "other sockets": "[error_of(lambda: socket.socket(kind)) for kind in (socket.AF_VSOCK, socket.AF_PACKET)]",
        "key rings and io_uring": f"[error_of_call(number) for number in {REFUSED_CALLS[platform.machine()]}]",
    }
    found = evaluate(Layout(tmp_path).command(), f"[{', '.join(facts.values())}]", imports="socket")
    assert dict(zip(facts, found, strict=True)) == {
        "processes": [1, 2],
        "interfaces": ["lo"],
        "own address": "127.0.0.1",
        "session": 1,
        "terminal": "ENXIO",
        "capabilities": ["0000000000000000"],
        "passwords": "none",
        "writes": ["EROFS", "EROFS", "EROFS", None, None],
        "other sockets": ["EAFNOSUPPORT"] * 2,  # without the filter, the second is EPERM
        "key rings and io_uring": ["ENOSYS"] * 4,
    }


def test_a_kill_is_reported_as_its_signal(tmp_path):
    command = Layout(tmp_path).command()
    with socket.socket(socket.AF_UNIX) as end:
        process = command.start(["-c", "import signal; signal.raise_signal(signal.SIGKILL)"], end)
    assert command.exit_code(process.wait()) == -signal.SIGKILL


def test_gpus_are_passed_through_and_other_devices_are_not(tmp_path):
    """The machine's /dev is replaced by one in which /dev/zero has the names of a GPU and of a disk."""
    inner = (
        "from pathlib import Path; from tests.sandbox.test_what_is_shown import Layout, evaluate\n"
        f"command = Layout(Path({str(tmp_path)!r})).command()\n"
        """print(evaluate(command, "[reach('/dev/' + name) for name in ('nvidia0', 'dri/renderD128', 'sda')]"))"""
    )
    devices = [
        word for name in ("nvidia0", "dri/renderD128", "sda") for word in ("--dev-bind", "/dev/zero", f"/dev/{name}")
    ]
    outer = ["bwrap", "--dev-bind", "/", "/", "--dev", "/dev", *devices, sys.executable, "-c", inner]
    assert subprocess.check_output(outer, text=True, cwd=Path(__file__).parents[2]) == "['write', 'write', 'none']\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run without root")
def test_it_works_for_a_user_other_than_root(monkeypatch):
    nobody = 65534
    as_nobody = {"user": nobody, "group": nobody, "extra_groups": []}
    if not needs.bubblewrap_works(**as_nobody):
        pytest.skip("only root may make namespaces here")
    python = shutil.which("python3", path="/usr/bin") or pytest.skip("needs a Python that every user can run")
    with tempfile.TemporaryDirectory(dir="/tmp") as root:
        layout = Layout(Path(root), kit="data/kit")
        for path in (Path(root), *Path(root).rglob("*")):
            os.chown(path, nobody, nobody)
        command = sandbox_command(layout.settings(), layout.folders, python, [], {})
        start = subprocess.Popen
        monkeypatch.setattr(subprocess, "Popen", lambda *words, **options: start(*words, **options, **as_nobody))
        assert layout.reach(command) == EXPECTED
        assert evaluate(command, "os.getuid()") == nobody
