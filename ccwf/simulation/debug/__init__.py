"""`ccwf simulate --debug`: the pool's engine and one worker, both in the thread that called `simulate`.

The server's daemon runs in its own thread, as in every simulation, and waits for the engine without a time limit.

- `session.py` hands the job from the daemon's thread to the caller's, and runs it there.
- `worker.py` runs the job's functions, and `surroundings.py` keeps what they change from the caller's program.
- `loop.py` has the clock that stands still at a breakpoint.
- `debugger.py` notices `q` and Ctrl-C, and `sources.py` makes a debugger see the author's files and not their copies.
"""
