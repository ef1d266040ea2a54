import shutil

import pytest

import ccwf
from tests.end_to_end.harness import write_job
from tests.simulation import conformance


@pytest.mark.parametrize("backend", ["processes", "pool"])
def test_the_grid_keeps_its_promises_on_both_transports(tmp_path, backend):
    count = len(conformance.CHECKS)
    job = write_job(tmp_path, workflows=[{"use": "conformance:Conformance", "num_rounds": count}])
    shutil.copy(conformance.__file__, job)
    result = ccwf.simulate(job, sites=3, workspace=tmp_path / "run", backend=backend)
    assert (result.error, len(result.workflows[0]["rounds"])) == (None, count)
