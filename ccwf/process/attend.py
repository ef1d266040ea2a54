"""Looking after a child process for as long as it runs: its messages, its output, and its end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ..logs.job_log import JobLog
from ..logs.output_lines import MAX_LINE, OutputLines
from .child import Child

LAST_OUTPUT = 0.5  # seconds to read what a stopped child has left, since a descendant may hold its pipes open


async def attend(child: Child, listen: Coroutine[Any, Any, None], on_line: Callable[[str], None]) -> None:
    """Run `listen`, which reads the child's messages, and give `on_line` each line that the child prints.

    This lasts until the child exits, `listen` ends, or the caller is cancelled. In each case the child and its
    descendants are then stopped, and what they still send or print is passed on.
    """
    listening = asyncio.create_task(listen)
    readers = [listening, asyncio.create_task(_read_lines(child.output, on_line))]
    exited = asyncio.create_task(child.process.wait())

    async def stop() -> None:
        await child.stop()
        await asyncio.wait(readers, timeout=LAST_OUTPUT)
        for reader in readers:
            reader.cancel()
        await asyncio.wait([exited, *readers])

    try:
        await asyncio.wait([listening, exited], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await to_the_end(stop())
    if not listening.cancelled():
        listening.result()


def output_to(job_log: JobLog) -> Callable[[str], None]:
    """The `on_line` that writes a child's output to a job's log."""
    return lambda line: job_log.write(logging.INFO, line, source="output")


async def to_the_end(work: Awaitable[None]) -> None:
    """Finish `work` even when cancelled, and only then pass the cancellation on."""
    task = asyncio.ensure_future(work)
    cancelled = False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    task.result()
    if cancelled:
        raise asyncio.CancelledError


async def _read_lines(output: asyncio.StreamReader, on_line: Callable[[str], None]) -> None:
    lines = OutputLines()
    try:
        while data := await output.read(MAX_LINE):
            for line in lines.add(data):
                on_line(line)
            await asyncio.sleep(0)  # a job that prints without end must not starve the loop
    finally:  # also if a descendant holds the pipe open
        for line in lines.end_line():
            on_line(line)
