"""`/metrics` and `/health` of a daemon. Only a daemon whose settings have `metrics` imports this.

`readings` takes the figures on the daemon's loop, `exposition` puts them into Prometheus's format, and `endpoint`
serves them from a thread of its own. None of it reads a job's events, errors or logs, so no metric of a model and no
text of a job's code can show.
"""
