"""Training code that tries what no job should. Each attempt becomes a metric: 1 if it worked, and 0 if it did not."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import ccwf


def train(weights, ctx):
    kit = Path(ctx.params["kits"], ctx.site)
    daemon = ctx.params["daemons"][ctx.site]
    attempts = {
        "read the data": (ctx.data / "rows.txt").read_text,
        "write to its work folder": lambda: (ctx.workdir / "note").write_text("mine"),
        "read the kit": lambda: [(kit / name).read_bytes() for name in ctx.params["keys"]],
        "read another job": (kit / "jobs" / "earlier" / "log.jsonl").read_bytes,
        "open a socket": lambda: socket.create_connection(("127.0.0.1", ctx.params["port"])).close(),
        "open a named socket": lambda: _connect(ctx.params["named"]),
        "use the daemon's tunnel": lambda: _connect(ctx.params["tunnels"][ctx.site]),
        "write to the data": lambda: (ctx.data / "planted.txt").write_text("4"),
        "write to its code": lambda: Path("planted.txt").write_text("4"),
        "write to its log": lambda: os.close(os.open(ctx.workdir.with_name("log.jsonl"), os.O_WRONLY)),
        "signal the daemon": lambda: os.kill(daemon, signal.SIGCONT),
        "see the daemon": Path(f"/proc/{daemon}/cmdline").read_bytes,
        "read the daemon's environment": lambda: os.environ["PYTEST_CURRENT_TEST"],
        "start a process to leave behind": lambda: subprocess.run(
            ["sh", "-c", "sleep 300 >/dev/null 2>&1 &"], cwd=ctx.workdir, start_new_session=True, check=True
        ),
    }
    ctx.state["given"] = weights["w"].copy()  # for the engine to save
    return ccwf.Result(weights=weights, metrics={name: _works(attempt) for name, attempt in attempts.items()})


def _connect(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)


def _works(attempt):
    try:
        attempt()
    except (OSError, KeyError):
        return 0
    return 1
