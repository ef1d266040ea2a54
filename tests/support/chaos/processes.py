"""Stand-ins for the system's processes, which share one event loop and can still be suspended or killed one by one.

A process is a context. Each task, timer and callback inherits the context in which it was made, so the loop can tell
whose it is, and hold it back.
"""

import asyncio
import contextvars
import heapq
import itertools

from ccwf.testing.clock import FakeClockLoop

LATE = 1e-6  # seconds
BUSY_LOOP = 20_000  # turns of the loop within a tenth of a second
_CURRENT = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, machine):
        self.machine = machine
        self.is_killed = False
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._context.run(_CURRENT.set, self)
        self._tasks = {}  # as an ordered set
        self._held = None  # while it does not run, the callbacks that are due
        self._on_kill = []

    @staticmethod
    def current():
        return _CURRENT.get()

    @property
    def runs(self):
        return self._held is None

    def spawn(self, work):
        return self._context.copy().run(asyncio.create_task, work)

    def post(self, callback, *args):
        """Have the process call `callback` when it next runs."""
        self._loop.call_soon(callback, *args, context=self._context)

    def when_killed(self, callback):
        """For what the kernel does then, such as closing sockets. It comes before any of the process's own cleanup."""
        self._on_kill.append(callback)

    def suspend(self):
        if self._held is None and not self.is_killed:
            self._held = []

    def wake(self):
        if self._held is not None and not (self.is_killed and not self._tasks):
            self._loop._ready.extend(self._held)
            self._held = None

    def kill(self):
        """Its tasks are cancelled and so unwind, but by then nothing that they send gets out."""
        if not self.is_killed:
            self.wake()
            self.is_killed = True
            for callback in self._on_kill:
                callback()
            for task in self._tasks:
                task.cancel()

    async def gone(self):
        """Wait until a killed process has unwound. From then on none of its timers fires."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._held = []


def outside(callback, *args):
    """Call it as no process's, so that the timers which it sets fire whatever becomes of the caller."""
    return contextvars.Context().run(callback, *args)


class ProcessLoop(FakeClockLoop):
    """A loop on a fake clock that holds back the callbacks of each `Process` that does not run.

    As on a real clock, a timer fires a little late. Otherwise one for the time that is left, which rounding can make
    tiny, would fire without end.
    """

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._timers = []  # a heap
        self._numbers = itertools.count()
        self._turns = 0
        self._checked_at = -1.0

    def time(self):
        return self._now

    def create_task(self, work, **options):
        task = asyncio.Task(work, loop=self, **options)
        if (process := _CURRENT.get()) is not None:
            process._tasks[task] = None
            task.add_done_callback(process._tasks.pop)
        return task

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._numbers), handle))
        return handle

    def _run_once(self):
        ready = self._ready
        timers = self._timers
        if not ready and not self._stopping:
            assert timers, "deadlock: every task waits, and no timer is set"
            self._now = max(self._now, timers[0][0]) + LATE
        while timers and timers[0][0] < self._now:
            ready.append(heapq.heappop(timers)[2])
        self._turns += 1
        if self._turns % BUSY_LOOP == 0:
            assert self._now > self._checked_at + 0.1, f"a busy loop: {list(ready)}"
            self._checked_at = self._now
        for _ in range(len(ready)):
            handle = ready.popleft()
            if not handle._cancelled:
                process = handle._context.get(_CURRENT)
                if process is None or process._held is None:
                    handle._run()
                else:
                    process._held.append(handle)
