"""The logs of daemons and jobs."""
