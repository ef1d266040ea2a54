"""The one log system of daemons, jobs and commands. A log entry is a level, an event and fields.

Code writes entries to `log` (logger.py). Each process says once where they go (routing.py): a child sends them to its
parent, a daemon prints them, and a program that imports ccwf gets them from `logging`. structlog turns them into lines
(rendering.py), such as those of a job's log.jsonl (job_log.py).
"""

from .logger import log, log_fields

__all__ = ["log", "log_fields"]
