import sys

from tests.end_to_end.harness import COMPLETED, run, write_job

SCRIPT = """\
import asyncio
import psutil
import ccwf

with open("starts", "a") as file:
    file.write(".")

async def cell():
    return ccwf.simulate("job", sites=2, overrides={"size": 12})

result = asyncio.run(cell())
print(result.status, result.model()["w"].shape, psutil.Process().children(recursive=True))
"""


def test_simulate_works_inside_a_running_loop_in_a_script_with_no_main_guard(tmp_path):
    write_job(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    script = run("-W", "error", "script.py", program=sys.executable, cwd=tmp_path)
    assert (script.out, script.err) == (f"{COMPLETED} (12,) []\n", "")
    assert (tmp_path / "starts").read_text() == "."
    assert (tmp_path / "runs" / "toy" / "result.json").exists()
