"""`simulate` in a real notebook kernel, whose event loop is running."""

import asyncio
import sys

import nbformat
import pytest
from nbclient import NotebookClient

import ccwf
from tests.end_to_end.harness import write_job

WAITING = """
    import time

    def train(weights, ctx):
        if ctx.params["fail"]:
            raise ValueError("<b>no rows</b>")
        while ctx.round == 1 and not Path(ctx.params["go"]).exists():
            time.sleep(0.05)
        return toy.train(weights, ctx)
"""
CELLS = {
    "setup": "import asyncio, sys, threading, ccwf, psutil\nasyncio.get_running_loop() and sys.executable",
    "interrupted": "ccwf.simulate('job', BACKEND)",
    "left": "psutil.Process().children(True), [t.name for t in threading.enumerate() if 'ccwf' in t.name]",
    "aborted": "ccwf.JobResult.load('runs/toy')",
    "resumed": """\
open('go', 'w').close()
def show(event):
    if isinstance(event, ccwf.RoundFinished):
        print(event.round)
ccwf.simulate('job', BACKEND, resume=True, on_event=show)""",
    "failed": "result = ccwf.simulate('job', BACKEND, overrides={'fail': True})",
}


class Watcher(NotebookClient):
    """Presses the stop button once the first round shows in the running cell."""

    progress = None

    def process_message(self, msg, cell, cell_index):
        shown = msg["content"]["data"] if msg["msg_type"] == "update_display_data" else {}
        if self.progress is None and "after round 0" in shown.get("text/plain", ""):
            self.progress = shown
            self.pressed = asyncio.ensure_future(self.km.interrupt_kernel())
        return super().process_message(msg, cell, cell_index)


@pytest.mark.parametrize("backend", ["backend='processes'", "backend='pool'", "debug=True"])
def test_a_notebook_shows_progress_and_summaries_and_its_stop_button_ends_the_run(tmp_path, backend):
    workflows = [{"use": "swarm", "num_rounds": 3, "key_metric": "rising"}]
    write_job(tmp_path, WAITING, workflows, {"go": str(tmp_path / "go"), "fail": False})
    cells = [nbformat.v4.new_code_cell(code.replace("BACKEND", backend)) for code in CELLS.values()]
    notebook = nbformat.v4.new_notebook(cells=cells)
    client = Watcher(notebook, kernel_name="python3", timeout=120, allow_errors=True)
    client.execute(cwd=str(tmp_path))
    nbformat.write(notebook, tmp_path / "run.ipynb")
    outputs = {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}

    def shown(cell, form="text/plain"):
        return [output.data[form] for output in outputs[cell] if "data" in output]

    assert shown("setup") == [repr(sys.executable)]
    assert "toy on 2 sites" in client.progress["text/html"] and "round 1 (2/3)" in client.progress["text/html"]
    assert shown("interrupted") == ["Job was aborted."]
    assert [output.get("ename") for output in outputs["interrupted"]] == [None, "KeyboardInterrupt"]
    assert shown("left") == ["([], [])"]
    assert ": it was interrupted" in shown("aborted", "text/html")[0]

    assert "".join(output.text for output in outputs["resumed"] if "text" in output) == "0\n1\n2\n"
    progress, summary = shown("resumed", "text/html")
    assert "toy: completed on 2 sites; highest rising " in progress
    assert "Job toy completed (2 sites)." in summary and "runs/toy/report.html" in summary
    assert ccwf.JobResult.load(tmp_path / "runs/toy.1").status == "FINISHED:COMPLETED"
    (failure,) = shown("failed", "text/html")
    assert "ValueError: &lt;b&gt;no rows&lt;/b&gt;" in failure
