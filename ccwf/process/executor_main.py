"""The entry point of an executor's process: `python -m ccwf.process.executor_main DESCRIPTOR`.

It runs the job's functions and scripts. All that it is told comes through that one socket, and none of it is secret.
"""

import faulthandler
import gc
import os
import sys
from contextlib import nullcontext
from pathlib import Path

from msgspec import Struct

from ..errors import Error, TaskError, is_disk_fault
from ..execution.calls import Call, KeptOutputs, Outcome, Task
from ..execution.disclosure import Disclosure
from ..execution.server import CallServer
from ..execution.user_code import UserCode
from ..job.job_modules import JobModules
from ..job.load import load_job
from ..job.orders import job_of
from ..sandbox.data_guard import DataGuard
from ..sandbox.settings import JobFolders
from ..tables.settings import TableSettings
from ..tensors.buffers import drop_spares
from .malloc import return_free_memory


class ExecutorSetup(Struct, frozen=True, kw_only=True):
    """The first message to an executor's process: which job to load, and what its code may know of the site."""

    job: str
    directory: str
    """The site's folder of the job, which holds `code` and `work`."""
    overrides: dict[str, str]
    sites: tuple[str, ...]
    attempt: int
    data: str | None
    private: bool
    table: TableSettings | None
    node_config: dict[str, bool | int | float | str]
    disclosure: Disclosure


class SiteExecutor:
    """The job's code at one site. It is loaded for the first call, and most jobs make none at the server."""

    def __init__(self, setup: ExecutorSetup, server: CallServer) -> None:
        self._guard = DataGuard()
        if setup.private:
            self._guard.install(JobFolders.data_path(setup.data), Path(setup.directory))
        self._setup = setup
        self._server = server
        self._code: UserCode | None = None
        self._last_was_rare = False
        self._outputs = KeptOutputs()

    def run(self, call: Call) -> Outcome:
        call = self._outputs.complete(call)
        # The allocator keeps what training has freed, for the next round. Around a rare task that only adds up.
        rare = call.task not in (Task.LOAD, Task.TRAIN, Task.EVALUATE, Task.CALL)
        if rare or self._last_was_rare:
            drop_spares()  # such as the buffer of the first model, which was still in use when its call ended
            return_free_memory()
        self._last_was_rare = rare
        try:
            self._code = self._code or self._load()
            self._modules.enter(call)
            with nullcontext() if call.private_sum is None else self._guard.lifted():
                outcome = self._code.run(call, self._server.lent_file)
        except TaskError as error:  # which `UserCode` has put in words already
            return Outcome(error=str(error), by_disk=error.by_disk)
        except (Error, OSError) as error:
            by_disk = is_disk_fault(error, of_jobs_code=True)
            return Outcome(error=self._setup.disclosure.put_in_words(error), by_disk=by_disk)
        if rare:
            drop_spares()
            return_free_memory()
        return outcome

    def close(self) -> None:
        if self._code is not None:
            self._code.close()

    def _load(self) -> UserCode:
        setup = self._setup
        directory = Path(setup.directory)
        spec = load_job(directory / "code", setup.overrides, setup.sites, started=True)
        job = job_of(spec, setup.job, setup.sites, attempt=setup.attempt)
        self._modules = JobModules(job)
        data = None if setup.data is None else Path(setup.data)
        return UserCode(
            job,
            lambda site: (data, directory),
            self._server.tell,
            setup.disclosure,
            table_settings=setup.table,
            node_config=setup.node_config,
        )


def main(descriptor: int) -> None:
    faulthandler.enable()  # a crash in native code leaves its Python stack in the log
    server = CallServer(descriptor)
    server.forward_logs()
    try:
        setup: ExecutorSetup = server.read(ExecutorSetup)
    except EOFError:  # the job process has refused the job, or could not load it
        return
    code = Path(setup.directory, "code")
    os.chdir(code)
    sys.path.insert(0, str(code))
    executor = SiteExecutor(setup, server)
    server.serve(Call, executor.run)
    executor.close()


if __name__ == "__main__":
    gc.freeze()  # the collector then skips the imported modules, which would be most of the work of exiting
    main(int(sys.argv.pop()))
