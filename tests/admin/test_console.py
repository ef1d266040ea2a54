import json
import os
import pty
import select
import signal
import stat
from contextlib import closing

import pytest
from prompt_toolkit.document import Document

from ccwf import SiteActive
from ccwf.admin.commands import COMMANDS, render, session
from ccwf.console import prompt
from ccwf.console.output import Output
from tests.cli.inline import ccwf
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, PATIENCE, ROOT, started, write_job


@pytest.fixture
def console(cluster):
    def run(*lines, who="boss", code=0, flags=()):
        return ccwf("admin", cluster.kits / who, *flags, input="\n".join(lines), code=code)

    return run


@pytest.fixture
def values(console):
    def run(*lines, **options):
        out = console(*lines, flags=["--json"], **options).stdout
        return [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]

    return run


def test_submit_prints_the_id_alone_and_follows_on_stderr(admin, followed_to_completion):
    result = followed_to_completion
    assert admin.get_job_meta(job_id := result.stdout.removesuffix("\n"))["job_id"] == job_id
    assert "swarm: round 1 (2/2)" in result.stderr
    assert "Job toy completed (2 sites)." in result.stderr
    assert f"download_job {job_id[:8]} fetches the models" in result.stderr


def test_submit_says_why_the_followed_job_failed(followed_to_failure):
    assert "Job failed in swarm, round 0, at south: ValueError: \\x1b[31m[bold]no data" in followed_to_failure.stderr


def test_a_bad_job_and_help_need_no_server(tmp_path, job, monkeypatch):
    monkeypatch.setattr(session, "PATIENCE", 0.1)
    kit = Cluster(tmp_path).kits / "lead"
    assert "'num_rounds'" in ccwf("submit", job, "--kit", kit, "--set", "swarm.num_round=3", code=2).stderr
    unreachable = ccwf("submit", job, "--kit", kit, code=1).stderr
    assert (unreachable.count("cannot reach the server"), unreachable.count("that it runs")) == (1, 1)
    assert "-m MAX" in ccwf("admin", kit, "-c", "? list_jobs").stdout
    assert json.loads(ccwf("admin", tmp_path, "--json", "-c", "help", code=2).stdout)["error"]["type"] == "ConfigError"


def test_following_says_what_a_job_waits_for_and_ctrl_c_leaves_it(cluster, admin, job):
    with started("submit", job, "--kit", cluster.kits / "lead", "--set", "job.sites=3", "--follow") as command:
        job_id = command.stdout.readline().strip()
        assert "waits for west (not connected)" in command.stderr.readline()
        command.send_signal(signal.SIGINT)
        assert "The job goes on" in command.finish().err
    assert command.returncode == 130
    assert admin.get_job_status(job_id) == "SUBMITTED"
    admin.abort_job(job_id)


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("lst_jobs", 2, "Did you mean 'list_jobs'?"),
        ("list_jobs -m -1", 2, "Usage: list_jobs"),
        ("abort_job", 2, "Missing argument 'JOB'"),
        ("submit_job 'open", 2, "no closing quotation"),
        ("disable_client nort", 2, "Did you mean 'north'?"),
        ("shutdown client", 2, "shutdown client SITE"),
        ("shutdown client north nowhere", 2, "no site 'nowhere'"),
        ("abort_job nothing", 1, "no job has an id"),
        ("sys_info west", 1, "west is not connected"),
    ],
)
def test_a_script_stops_at_its_first_failure(console, values, line, code, said):
    result = console("# a comment", "", line, "help", code=code)
    assert said in result.stderr
    assert result.stdout == ""
    [value] = values(line, "help", code=code)
    assert said in value["error"]["message"]
    assert value["exit_code"] == code


def test_an_org_admin_stops_nothing_with_shutdown_all(console, admin):
    console("shutdown all", who="steward", code=1)
    assert [entry for entry in admin.get_audit_trail() if entry["action"] == "shut down"] == []


def test_shutdown_all_stops_the_sites_and_then_the_server(tmp_path):
    with Cluster(tmp_path).start("hub", "north") as cluster:
        assert ccwf("admin", cluster.kits / "boss", "-c", "shutdown all").stdout == "Stopped north, server.\n"
        assert [daemon.command.wait(PATIENCE) for daemon in cluster.daemons.values()] == [0, 0]


def test_each_command_gives_one_json_value(values, completed, queued, job, tmp_path):
    lines = [
        *(f"{name} {completed[:8]}" for name in ("get_job_meta", "list_jobs -d", "show_errors")),
        *(f"{name} {queued[:8]}" for name in ("clone_job", "abort_job", "resume_job", "abort_job", "delete_job")),
        f"get_job_log {completed} all",
        f"download_job {completed} {tmp_path}",
        f"submit_job {job} --set job.sites=3",
        *("check_status server", "check_status client", "sys_info", "show_audit -m 3", "show_errors", "help"),
        *("disable_client west", "enable_client west", "bye"),
    ]
    answers = values(*lines, "what comes after bye is not read")
    assert len(answers) == len(lines)
    assert set(answers[8]["logs"]) == {"server", "north", "south"}
    assert answers[9]["models"]["best"] == str(tmp_path / "models" / "best.safetensors")
    assert answers[10]["waiting_for"] == {"west": "not connected"}
    assert list(answers[13]["unavailable"]) == ["west"]


def test_sys_info_lists_packages_only_when_asked_and_allowed(values, console, cluster):
    [withheld] = values("sys_info -d north")
    assert withheld["machines"]["north"]["packages"] == "withheld"
    assert "withheld by its policy (share_packages)" in console("sys_info -d north").stdout
    cluster.configure("north", policy={"share_logs": True, "share_packages": True})
    brief, detailed = (answer["machines"]["north"] for answer in values("sys_info north", "sys_info -d north"))
    cluster.configure("north", policy={"share_logs": True})
    assert detailed.keys() - brief.keys() == {"gpus", "packages"}
    assert detailed["packages"]["pytest"] == pytest.__version__


def test_watch_job_gives_a_json_line_per_event(values, completed, failed):
    events = values(f"watch_job {completed}")
    assert [event["metrics"]["rising"] for event in events if event["type"] == "RoundFinished"] == [0, 1]
    assert events[-1]["status"] == COMPLETED
    assert values(f"watch_job {failed}", code=1)[-1]["failure"]["site"] == "south"


def test_lists_say_what_a_job_waits_for_and_why_one_failed(console, queued, failed):
    out = console("list_jobs").stdout
    assert f"{queued[:8]} waits for west (not connected)" in out
    assert f"{failed[:8]} failed (swarm, round 0, at south): ValueError" in out


def test_a_jobs_text_stays_text(console, failed):
    for line in (f"get_job_meta {failed}", f"show_errors {failed}", "show_errors", f"get_job_log {failed} all"):
        out = console(line).stdout
        assert "\\x1b[31m[bold]no data" in out
        assert f"\n{COMPLETED}" not in out


def test_a_log_line_that_is_not_json_is_kept():
    assert render.log_entries('{"event": "a"}\n[1]\n{"ev') == [{"event": "a"}, {"event": "[1]"}, {"event": '{"ev'}]


def test_a_running_job_shows_in_the_status_and_can_be_resumed_as_soon_as_abort_returns(console, admin, job, gate):
    job_id = admin.submit_job(job, {"gate": gate.name})
    active = (event for event in admin.follow(job_id) if isinstance(event, SiteActive))
    next(event for event in active if (event.site, event.round, event.action[:5]) == ("north", 1, "train"))
    row = console("check_status client north").stdout.splitlines()[1].split()
    assert row[:5] == ["north", "one", "connected", job_id[:8], "1"]
    assert row[5].startswith("train")
    assert row[-1] == "ago"

    admin.abort_job(job_id)
    assert admin.resume_job(job_id[:8]) == job_id
    gate.close()
    assert admin.wait_for_job(job_id).status == COMPLETED
    admin.delete_job(job_id)


def test_download_says_what_policy_withheld(console, completed, withholding, tmp_path):
    result = console(f"download_job {completed} {tmp_path}", f"get_job_log {completed} all")
    assert "the last model was not downloaded: north refused: boss is not listed in its policy" in result.stderr
    assert "south refused: by its policy (share_logs)" in result.stderr
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"result.json", "report.html", "job-code"}
    assert f"Report: {tmp_path}/report.html" in result.stdout


def test_download_fails_if_no_site_has_a_sound_model(cluster, console, completed, tmp_path):
    files = {path: path.read_bytes() for path in cluster.kits.glob(f"*/jobs/{completed}/models/last.safetensors")}
    try:
        for path in files:
            path.write_bytes(b"damaged")
        assert "changed or damaged" in console(f"download_job {completed} {tmp_path}", code=1).stderr
    finally:
        for path, data in files.items():
            path.write_bytes(data)
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["best.safetensors"]


def test_check_links_measures_each_direction_and_leaves_no_job(console, admin):
    rows = [line.split() for line in console("check_links").stdout.splitlines()[1:]]
    assert [row[:3] for row in rows] == [["north", "south", "relay"], ["south", "north", "relay"]]
    assert admin.list_jobs(name_prefix="check_links") == []


def test_completion(cluster, completed, tmp_path, monkeypatch):
    (tmp_path / "my jobs" / "digits").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with closing(session.AdminSession(cluster.kits / "boss", Output(print))) as opened:

        def offered(line):
            return [
                each.text for each in prompt.CommandCompleter(COMMANDS, opened).get_completions(Document(line), None)
            ]

        assert offered("check_") == ["check_status", "check_links"]
        assert offered(f"abort_job {completed[:6]}") == [completed]
        assert offered(f"get_job_log {completed} north s") == ["server", "south"]
        assert offered("shutdown c") == ["client"]
        assert offered("submit_job --set a=1 m") == ["my\\ jobs/"]
        assert offered("submit_job my\\ jobs/") == offered("submit_job 'my jobs/d") == ["my\\ jobs/digits/"]
        assert offered("submit_job --set ") == offered("submit_job nowhere/") == offered("nonsense ") == []


def test_the_prompt_outlasts_ctrl_c_asks_before_it_deletes_and_keeps_history(cluster, admin, queued):
    ours, theirs = pty.openpty()
    screen = b""

    def expect(text, keys=""):
        nonlocal screen
        while text.encode() not in screen:
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 4096)
        screen = screen.partition(text.encode())[2]
        os.write(ours, keys.encode())

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with started("admin", cluster.kits / "boss", env=os.environ | {"TERM": "dumb"}, **streams) as command:
        expect("tests>", f"watch_job {queued}\r")
        expect("waits for west")
        command.send_signal(signal.SIGINT)
        expect("Interrupted.")
        expect("tests>", f"delete_job {queued}\r")
        expect("[y/N]", "n\n")
        expect("nothing was done")
        expect("tests>", "bye\r")
        assert command.wait(PATIENCE) == 0
    os.close(ours)
    os.close(theirs)
    history = cluster.kits / "boss" / prompt.HISTORY
    assert f"watch_job {queued}" in history.read_text()
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


def test_the_manual_has_every_command():
    manual = (ROOT / "docs/reference/console.md").read_text()
    assert [name for name in COMMANDS if f"`{name}" not in manual] == []


def test_show_errors_lists_a_jobs_warnings(console, admin, tmp_path):
    job = write_job(tmp_path, workflows=[{"use": "swarm", "site_weights": {"north": 0}}])
    job_id = admin.submit_job(job, {"job.sites": ["north", "south"]})
    admin.wait_for_job(job_id)
    out = console(f"show_errors {job_id}").stdout
    assert "warning: swarm, north, round 0: site_weights gives its updates no weight" in out
