"""Which sites a workflow goes on with, when their machines fail.

`keeper.py` makes those decisions for `Supervisor`. `setbacks.py` limits how often one site may interrupt the work, and
says when a suspended site is tried again. `holders.py` has the wait for checkpoints whose sites are lost.
"""
