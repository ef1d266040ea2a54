"""Whose `ctx.cache` a process keeps, when it serves more sites than it has caches."""

import uuid

import pytest

from ccwf.execution.calls import Call, Task
from ccwf.execution.disclosure import Disclosure
from ccwf.execution.user_code import UserCode
from ccwf.job.load import load_job
from ccwf.job.orders import job_of


@pytest.mark.parametrize(
    ("of_workflow", "has_spare_memory", "kept"), [(True, True, "abcd"), (True, False, "cd"), (False, True, "cd")]
)
def test_only_a_workflows_own_functions_keep_more_caches_and_only_in_spare_memory(
    tmp_path, of_workflow, has_spare_memory, kept
):
    (tmp_path / "job.yaml").write_text("name: x\ntable: '{data}'\nworkflows: [{use: statistics}]")
    job = job_of(load_job(tmp_path), str(uuid.uuid4()), tuple("abcd"), attempt=0)
    code = UserCode(
        job, lambda site: (None, tmp_path), print, Disclosure(), 2, has_spare_memory=lambda: has_spare_memory
    )

    def cache_of(site):
        return code._context(Call(Task.CALL, site, of_workflow=of_workflow)).cache

    for site in "abcd":
        cache_of(site)["table"] = site
    assert "".join(cache_of(site).get("table", "") for site in "dcba")[::-1] == kept
