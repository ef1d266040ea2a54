"""`breakpoint()` in a job that a real notebook kernel debugs."""

from jupyter_client.manager import run_kernel

from tests.end_to_end.harness import write_job

TASK = """
import toy

def train(weights, ctx):
    breakpoint()
    return toy.train(weights, ctx)
"""


def test_the_prompt_comes_under_the_cell_and_quitting_leaves_the_kernel_usable(tmp_path):
    write_job(tmp_path, TASK)
    typed = iter(["p ctx.round + 42", "c", "q"])
    printed = []
    with run_kernel(cwd=str(tmp_path)) as kernel:

        def cell(code):
            return kernel.execute_interactive(
                code,
                allow_stdin=True,
                stdin_hook=lambda message: kernel.input(next(typed)),
                output_hook=lambda message: printed.append(message["content"].get("text", "")),
                timeout=90,
            )["content"]

        assert cell("import ccwf; ccwf.simulate('job', debug=True)")["ename"] == "KeyboardInterrupt"
        cell("import asyncio; await asyncio.sleep(0); print(ccwf.JobResult.load('runs/toy').status)")
    assert {"42", "FINISHED:ABORTED"} <= set("".join(printed).splitlines())
