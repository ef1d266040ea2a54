"""`wait_for_sites`: a job that would fail only because sites are away waits for them instead.

The failing workflow names the sites that it needs (`absences.py`). `rules.py` decides whether the job waits, and for
how long. `waiter.py` is the shell around those rules: it asks the sites to pause, and hears when they are back. The
job then deploys again and goes on from its last commit, as after a restart of the server.
"""
