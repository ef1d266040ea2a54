"""A daemon's log, as text and as JSON."""

import json
import re
import subprocess
import sys
import textwrap

from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, read_log, run, write_job

HOSTILE = "a\x1b[2J\x9b\n2030-01-01 00:00:00Z INFO forged"


def logged_by(code, log_format):
    program = f"from ccwf.cli.logs import *\nwith daemon_log({log_format!r}):\n"
    program += textwrap.indent(textwrap.dedent(code), "    ")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == ""
    return done.returncode, done.stderr.splitlines()


def test_text_from_elsewhere_is_inert_in_an_event_a_field_and_a_traceback():
    code = f"log.error('%s', {HOSTILE!r}, site={HOSTILE!r}, exc_info=ValueError({HOSTILE!r}))"
    first, *later = logged_by(code, "text")[1]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ ERROR a\\x1b\[2J\\x9b", first)
    assert [line[:4] for line in later] == ["    "] * 4
    assert all(line.isprintable() for line in later)
    [line] = logged_by(code, "json")[1]
    assert line.isprintable()
    assert json.loads(line)["site"] == HOSTILE


def test_text_shows_the_fields_that_the_sentence_does_not_name():
    [line] = logged_by("log.info('north is late', site='north', job='j', round=0, copy_at=None)", "text")[1]
    assert line.endswith("Z INFO north is late job=j round=0")


def test_all_that_python_would_print_is_json_too():
    code = """
        import logging, threading, warnings
        class Broken:
            def __del__(self): 1 / 0
        warnings.warn("of a library")
        logging.getLogger("asyncio").error("from its log")
        thread = threading.Thread(target=lambda: [][0])
        thread.start(), thread.join(), Broken()
        raise KeyError("a bug")
    """
    code, lines = logged_by(code, "json")
    warning, library, *failures = map(json.loads, lines)
    assert "of a library" in warning["event"]
    assert (library["logger"], library["event"]) == ("asyncio", "from its log")
    last_lines = [entry["exception"].splitlines()[-1].partition(":")[0] for entry in failures]
    assert (code, last_lines) == (1, ["IndexError", "ZeroDivisionError", "KeyError"])


def test_the_error_that_stops_a_daemon_is_json_and_keeps_its_exit_code(tmp_path):
    entry = json.loads(run("site", tmp_path / "none", "--log-format", "json", code=2).err)
    assert entry["level"] == "error"
    assert entry["event"] == run("site", tmp_path / "none", code=2).err.strip()


def test_the_daemons_name_the_job_site_workflow_and_round(tmp_path):
    with Cluster(tmp_path, sites=("north", "south")) as cluster:
        daemons = dict(cluster.start(options=("--log-format", "json", "-v")).daemons)
        admin = cluster.connect()
        job = admin.submit_job(write_job(tmp_path, sites=["north", "south"]))
        assert admin.wait_for_job(job).status == COMPLETED
        assert cluster.stop("north", "south", "hub") == [0, 0, 0]
    hub, north = ([json.loads(line) for line in daemons[name].output().splitlines()] for name in ("hub", "north"))
    assert {entry["site"] for entry in hub if entry["event"].endswith("is connected")} == {"north", "south"}
    assert {entry["site"] for entry in north} == {"north"}
    assert {entry.get("job") for entry in hub + north if job in entry["event"]} == {job}
    training = next(entry for entry in north if entry["event"] == "training")
    assert (training["job"], training["workflow"], training["round"]) == (job, "swarm", 0)


def test_a_jobs_error_has_its_traceback_apart_and_its_code_never_meets_structlog(tmp_path):
    code = "import sys\ndef train(weights, ctx):\n    raise ValueError('structlog' in sys.modules)"
    run("simulate", write_job(tmp_path, code), "-w", tmp_path / "run", code=1)
    entries = [entry for site in (tmp_path / "run/sites").iterdir() for entry in read_log(tmp_path / "run", site.name)]
    error = next(entry for entry in entries if "exception" in entry)
    assert re.fullmatch(r"ValueError: False \(task.py:\d+\)", error["event"])
    assert (error["workflow"], error["round"], error["exception"][:9]) == ("swarm", 0, "Traceback")


def test_a_job_process_logs_without_importing_structlog(tmp_path):
    code = """
        import sys
        from ccwf.logs import log

        class Client(ccwf.ClientSideController):
            async def run(self):
                log.warning("a workflow logs")
                raise ValueError("structlog" in sys.modules)

        class Logging(ccwf.ServerSideController):
            client = Client
    """
    job = write_job(tmp_path, textwrap.dedent(code), [{"use": "task:Logging"}])
    run("simulate", job, "-w", tmp_path / "run", code=1)
    entries = [entry for site in (tmp_path / "run/sites").iterdir() for entry in read_log(tmp_path / "run", site.name)]
    assert any(entry["event"] == "a workflow logs" for entry in entries)
    assert any(entry["event"].startswith("ValueError: False") for entry in entries)
