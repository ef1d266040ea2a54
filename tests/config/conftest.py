from tests.job.conftest import job

__all__ = ["job"]
