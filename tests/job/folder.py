import pytest

import ccwf
from ccwf.job.load import load_job
from ccwf.job.overrides import parse_flags


class Folder:
    """A job folder in either layout, loaded with `--set` flags. Faults come without the folder's path."""

    def __init__(self, path):
        self.path = path

    def load(self, *flags, sites=None):
        return load_job(self.path, parse_flags(flags), sites)

    def faults(self, *flags, sites=None):
        with pytest.raises(ccwf.ConfigError) as caught:
            self.load(*flags, sites=sites)
        return [fault.removeprefix(f"{self.path}/") for fault in caught.value.faults]

    def fault(self, *flags, sites=None):
        (fault,) = self.faults(*flags, sites=sites)
        return fault
