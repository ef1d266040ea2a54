"""A server's sites, real or simulated, behind the one interface in `interface.py`."""
