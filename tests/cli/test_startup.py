import sys

import ccwf
from tests.end_to_end.harness import run, write_job

LIBRARIES = {"numpy", "zmq", "cryptography", "rich", "safetensors", "ml_dtypes", "psutil", "torch", "structlog"}
OPTIONAL = {"plotly", "prometheus_client", "prompt_toolkit", "pathspec", "ray"}


def loaded_by(code, *arguments):
    code = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    return set(run("-c", code, *arguments, program=sys.executable).out.splitlines()[-1].split())


def loaded_by_command(*arguments):
    loaded = loaded_by("from ccwf.cli import main; main()", *arguments)
    assert "ccwf.cli" in loaded
    return loaded


def test_help_loads_nothing_but_click():
    assert loaded_by_command("--help") & {*LIBRARIES, *OPTIONAL, "yaml", "msgspec", "asyncio", "logging"} == set()


def test_check_loads_neither_the_engine_nor_the_jobs_libraries(tmp_path):
    unneeded = {*LIBRARIES, *OPTIONAL, "sqlite3", "ccwf.integrations.nvflare.layout", "ccwf.report.result"}
    assert loaded_by_command("check", write_job(tmp_path)) & unneeded == set()


def test_check_does_without_the_context_and_the_lines_of_a_gitignore_that_match_nothing(tmp_path):
    job = write_job(tmp_path)
    (job / ".gitignore").write_text("# what Python writes\n*.egg-info/\n/htmlcov\n")
    assert loaded_by_command("check", job) & {"pathspec", "ccwf.workflow.context"} == set()


def test_check_does_without_structlog_even_when_verbose(tmp_path):
    assert "structlog" not in loaded_by_command("check", "-v", write_job(tmp_path))


def test_a_simulation_writes_its_report_without_loading_plotly(tmp_path):
    loaded = loaded_by_command("simulate", write_job(tmp_path), "-w", tmp_path / "run")
    assert loaded & {*OPTIONAL, "ccwf.report.terminal.live", "ccwf.admin"} == set()
    assert "Plotly" in (tmp_path / "run" / "report.html").read_text()


def test_the_daemons_do_without_numpy():
    assert "numpy" not in loaded_by("import ccwf.server.daemon, ccwf.site.daemon")


def test_a_daemon_without_metrics_does_without_their_library():
    assert "prometheus_client" not in loaded_by("import ccwf.cli.serve")


def test_help_lists_the_commands():
    assert {"check", "simulate"} <= set(run("--help").out.split())


def test_python_m_ccwf_is_the_command():
    assert ccwf.__version__ in run("-m", "ccwf", "--version", program=sys.executable).out


def test_an_unknown_command_exits_with_2():
    assert "simulat" in run("simulat", code=2).err
