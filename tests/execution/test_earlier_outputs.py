import numpy as np
import pytest

from ccwf.execution.calls import Call, KeptOutputs, SentOutputs, Task
from ccwf.execution.model_stream import from_bytes_with_models, to_bytes_with_models
from ccwf.workflow.output_codec import pack_output
from ccwf.workflow.task_results import ResultsOfTask


def test_an_output_crosses_once_for_all_sites_and_tasks_and_again_if_its_request_got_no_answer():
    calls = [Call(Task.TRAIN, site, outputs={"first": pack_output("first", np.ones(2**17))}) for site in "ab"]
    sent, kept = SentOutputs(), KeptOutputs()
    sent.leave_out(calls)  # a request that was cancelled
    for mebibytes in (1, 0):
        request = to_bytes_with_models(sent.leave_out(calls))
        sent.note(calls)
        assert len(request) >> 20 == mebibytes
        received = map(kept.complete, from_bytes_with_models(request, list[Call]))
        assert [ResultsOfTask(call.site, call.outputs)["first"].sum() for call in received] == [2**17, 2**17]


@pytest.mark.parametrize(("site", "why"), [("a", "no earlier workflow has committed one"), ("server", "at the server")])
def test_a_missing_output_says_why(site, why):
    results = ResultsOfTask(site, {})
    assert results.get("first") is None
    with pytest.raises(KeyError, match=why):
        results["first"]
