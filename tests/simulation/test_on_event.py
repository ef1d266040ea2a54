"""`simulate(on_event=...)`."""

import threading

import pytest

import ccwf
from ccwf.report.recorder import document_of
from tests.end_to_end.harness import COMPLETED, write_job

LOGGING = """
    def train(weights, ctx):
        ctx.log("loss", 0.5, step=ctx.round)
        while ctx.round == 1 and not Path(ctx.params["go"]).exists():
            signal.pause()
        return toy.train(weights, ctx)
"""


class Pruned(Exception):
    pass


@pytest.mark.parametrize(("backend", "error"), [("processes", KeyboardInterrupt), ("pool", Pruned)])
def test_an_exception_aborts_the_job_and_a_resume_gives_all_events_from_the_first(tmp_path, backend, error):
    job = write_job(tmp_path, LOGGING, [{"use": "swarm", "num_rounds": 2}], {"go": str(tmp_path / "go")})
    options = {"workspace": tmp_path / "run", "backend": backend}
    seen = []

    def prune(event):
        assert threading.current_thread() is threading.main_thread()
        seen.append(event)
        if isinstance(event, ccwf.RoundFinished):
            raise error

    with pytest.raises(error):
        ccwf.simulate(job, **options, on_event=prune)
    aborted = ccwf.JobResult.load(tmp_path / "run")
    assert aborted.status == "FINISHED:ABORTED"
    assert ("on_event raised Pruned" if error is Pruned else "it was interrupted") in aborted.error["message"]
    assert isinstance(seen[-1], ccwf.RoundFinished if error is Pruned else ccwf.JobFinished)

    def stop_too_late(event):
        events.append(event)
        if isinstance(event, ccwf.JobFinished):
            for thread in threading.enumerate():
                if thread.name == "ccwf simulation":
                    thread.join()
            ccwf.stop_simulation(tmp_path / "run")

    events = []
    (tmp_path / "go").touch()
    result = ccwf.simulate(job, **options, resume=True, on_event=stop_too_late)
    told = document_of(events)
    assert (told["status"], told["workflows"], told["logged"]) == (COMPLETED, result.workflows, result.logged)
    assert (len(result.workflows[0]["rounds"]), len(result.logged)) == (2, 4)
    assert [event for event in events if isinstance(event, ccwf.JobFinished)] == events[-1:]
    with pytest.raises(ccwf.JobNotFound):
        ccwf.stop_simulation(tmp_path / "run")


async def coroutine(event):
    pass


@pytest.mark.parametrize(("function", "complaint"), [([], "a function that takes an event"), (coroutine, "async def")])
def test_what_cannot_be_called_is_refused_before_the_workspace_is_made(tmp_path, function, complaint):
    with pytest.raises(ccwf.ConfigError, match=complaint):
        ccwf.simulate(write_job(tmp_path), workspace=tmp_path / "run", on_event=function)
    assert not (tmp_path / "run").exists()
