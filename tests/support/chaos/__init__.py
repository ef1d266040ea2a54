"""A deterministic simulation: from a seed, a job, a series of faults, and the checks of what must hold regardless.

The server's and the sites' daemons, their stores and the engine are the real ones, on a fake clock.

| module | has |
|---|---|
| `simulation.py` | `simulate(seed)`: the start of all else |
| `job.py`, `training.py`, `private.py` | the job that a seed draws, and its code |
| `story.py`, `faults.py` | when the faults strike, what each does, and what it lets a job fail for |
| `checks.py`, `liveness.py` | what must hold of commits and results, and of a job that stands still |
| `private_watch.py` | what must hold of all that a private job releases |
| `deployment.py` | the daemons and the admin |
| `processes.py`, `sockets.py`, `job_process.py` | stand-ins for the system's processes, for ZeroMQ and for a launch |
"""
