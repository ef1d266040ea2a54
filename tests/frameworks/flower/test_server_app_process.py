"""How the ServerApp's process ends, and what the host makes of one that misbehaves."""

import asyncio
import os
from types import SimpleNamespace

import psutil
import pytest

from ccwf.execution.disclosure import Disclosure
from ccwf.integrations.flower.envelopes import ServerAppSetup
from ccwf.integrations.flower.workflow import app_folder, server_app_process
from ccwf.integrations.flower.workflow.app_folder import AppFolder
from ccwf.integrations.flower.workflow.server_app_process import AppExit, ServerAppProcess
from ccwf.sandbox.commands import plain_python
from tests.end_to_end.harness import PATIENCE
from tests.frameworks.flower.small_apps import write_app


def exit_of(tmp_path, server):
    async def run():
        job = SimpleNamespace(folder=write_app(tmp_path, server, ""))
        site = SimpleNamespace(job=job, disclosure=Disclosure(deployed=True), python_command=plain_python)
        folder = AppFolder(tmp_path)
        setup = ServerAppSetup(
            reference="small.server:app",
            folder=str(folder.path),
            job="job",
            nodes=2,
            run_config={},
            seed=None,
            quotes_errors=False,
        )
        messages = asyncio.Queue()
        ServerAppProcess(site, folder, setup, messages.put_nowait)
        async with asyncio.timeout(PATIENCE):
            while not isinstance(message := await messages.get(), AppExit):
                pass
        return message

    return asyncio.run(run())


def test_threads_and_exit_handlers_finish_files_are_flushed_and_no_child_is_left(tmp_path):
    server = """
    import atexit, subprocess
    unclosed = open("unclosed.txt", "w")

    def after_the_app():
        threading.main_thread().join()
        Path("thread.txt").write_text("late")

    @app.main()
    def main(grid, context):
        unclosed.write("buffered")
        threading.Thread(target=after_the_app).start()
        atexit.register(Path("handler.txt").write_text, "last")
        Path("pid").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    """
    error, files, warnings = exit_of(tmp_path, server)
    child = int(files.pop("pid"))
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert files == {"unclosed.txt": b"buffered", "thread.txt": b"late", "handler.txt": b"last"}
    assert (error, warnings) == (None, set())


def test_a_thread_that_never_ends_costs_a_warning_and_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(server_app_process, "EXIT_PATIENCE", 0.2)
    server = """
    import atexit

    @app.main()
    def main(grid, context):
        atexit.register(save, done=True)
        threading.Thread(target=threading.Event().wait).start()
    """
    error, files, (warning,) = exit_of(tmp_path, server)
    assert (error, files) == (None, {"saved.json": b'{"done": true}'})
    assert "was ended 0.2 s after the app" in warning


def test_a_message_for_no_node_fails_the_app(tmp_path):
    server = """
    from ccwf.integrations.flower.envelopes import Address, Instruction, Pushed, payload_of

    @app.main()
    def main(grid, context):
        grid._tell(Pushed([Instruction(Address(-1, 1), "train", None, 0.0, payload_of([b""]))]))
    """
    assert "sent what cannot be read (a message is for none of the nodes" in exit_of(tmp_path, server).error


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/task.py").touch()
    folder = AppFolder(tmp_path)
    folder.fill(tmp_path / "code")
    return folder


def test_a_file_that_cannot_be_handed_over_costs_no_other(folder, monkeypatch):
    monkeypatch.setattr(app_folder, "MAX_BYTES", 10)
    (folder.path / "data").mkdir()
    for name, size in {"data/a": 5, "model": 6, "huge": 11, "server_app.log": 1, os.fsdecode(b"\xff"): 1}.items():
        (folder.path / name).write_bytes(b"x" * size)
    warnings = []
    assert folder.written(warnings.append) == {"model": b"xxxxxx"}
    assert len(warnings) == 4


def test_no_link_is_followed(folder, tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/key").write_text("secret")
    (folder.path / "file").symlink_to(tmp_path / "keys/key")
    (folder.path / "folder").symlink_to(tmp_path / "keys")
    os.mkfifo(folder.path / "pipe")
    os.link(tmp_path / "keys/key", folder.path / "second name")
    warnings = []
    assert folder.written(warnings.append) == {}
    assert len(warnings) == 4
    folder.path.rename(tmp_path / "moved")
    folder.path.symlink_to(tmp_path / "keys")
    assert folder.written(warnings.append) == {}
