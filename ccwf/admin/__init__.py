"""Operating a federation: the Python API, and the console on top of it."""
