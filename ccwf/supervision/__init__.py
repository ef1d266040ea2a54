"""The server's supervision of a job: which sites are live, what has been committed, and when a workflow ends.

Begin with `state_machine.py`, which makes every decision, and `phases.py`. `lost_sites.py` says how a lost site is
noticed. `driver.py` is the only module here that reads a clock or causes I/O.
"""
