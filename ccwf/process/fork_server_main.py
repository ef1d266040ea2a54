"""The fork server's own process: it imports the engine, and then forks a job process for each request."""

import gc
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module

_ENGINE = ("ccwf.process.main", "ccwf.controllers", "ccwf.executors", "safetensors.numpy")


def _serve(requests: socket.socket) -> int:
    """Fork a child for each request. This returns only in such a child, with the descriptor of its pipe."""
    children: dict[int, socket.socket] = {}
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        poll = select.poll()
        for end in (requests, woken):
            poll.register(end, select.POLLIN)
        if woken.fileno() in dict(poll.poll()):
            woken.recv(4096)
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with suppress(OSError, KeyError), children.pop(ended[0]) as status:
                    status.sendall(os.waitstatus_to_exitcode(ended[1]).to_bytes(4, signed=True))
            continue
        request, descriptors, _, _ = socket.recv_fds(requests, 2**16, 3)
        if not request:
            os._exit(0)
        pipe, output, status_descriptor = descriptors
        status = socket.socket(fileno=status_descriptor)
        if pid := os.fork():
            os.setpgid(pid, pid)
            os.close(pipe)
            os.close(output)
            children[pid] = status
            with suppress(OSError):
                status.sendall(pid.to_bytes(4))
            continue
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for end in (requests, woken, wake, status, *children.values()):
            end.close()
        _take_surroundings(output, *json.loads(request))
        return pipe


def _take_surroundings(output: int, cwd: str, environment: dict[str, str]) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.chdir(cwd)
    os.environ.update(environment)


def _imported_packages() -> set[str]:
    return {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names


def _run_job_process(pipe: int) -> None:
    from . import main

    inherited = _imported_packages()
    main.main(pipe, main.fork_executor(pipe))
    # Skip the interpreter's teardown, which takes 0.3 s with PyTorch, unless a workflow's own code may rely on it.
    if _imported_packages() <= inherited:
        os._exit(0)


if __name__ == "__main__":
    _, descriptor, *libraries = sys.argv
    del sys.argv[1:]
    gc.disable()
    for module in (*_ENGINE, *libraries):
        with suppress(Exception):  # the job process meets the same fault, and can report it
            import_module(module)
    gc.freeze()  # or a child's collector would write to, and so copy, every page
    gc.enable()
    _run_job_process(_serve(socket.socket(fileno=int(descriptor))))
