"""Running workflows: the controllers, their supervision, and the calls into a job's code."""
