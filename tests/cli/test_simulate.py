import os
import re

import pytest

import ccwf
from tests.cli import inline
from tests.end_to_end.harness import read_log, run, write_job

TALKATIVE = """
    def train(weights, ctx):
        print(f"stdout of {ctx.site}")
        print(f"stderr of {ctx.site}", file=sys.stderr)
        subprocess.run(["echo", f"child of {ctx.site}"])
        ctx.log("records", int(ctx.data.read_text()))
        return toy.train(weights, ctx)
"""


@pytest.fixture(scope="module")
def piped(tmp_path_factory):
    home = tmp_path_factory.mktemp("piped")
    write_job(home, TALKATIVE, [{"use": "swarm", "key_metric": "rising"}, {"use": "cross_site_eval"}])
    (home / "no.txt").write_text("11")
    (home / "007.txt").write_text("22")
    flags = ["--sites", "no,007", "--data", "{site}.txt", "--set", "swarm.num_rounds=2", "--set", "size=5", "--relay"]
    return run("simulate", "job", *flags, cwd=home), ccwf.JobResult.load(home / "runs" / "toy")


def test_piped_output_is_a_plain_line_per_round_and_a_summary(piped):
    command, result = piped
    assert command.err == ""
    assert command.out.replace("\n", "").isprintable()
    assert re.findall(r"^swarm: round (\d) ", command.out, re.MULTILINE) == ["0", "1"]
    for row in ("no update", "007 update", "last", "best"):
        assert re.search(rf"^{row} +\d", command.out, re.MULTILINE)
    assert "Job toy completed" in command.out
    assert str(result.directory.relative_to(result.directory.parents[1]) / "result.json") in command.out


def test_what_the_outputs_encoding_lacks_is_escaped(tmp_path):
    write_job(tmp_path)
    flags = ["-w", "zürich", "--set", "swarm.num_rounds=1"]
    command = run("simulate", "job", *flags, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert r"z\xfcrich/result.json" in command.out


def test_sites_data_and_overrides_reach_the_job(piped):
    _, result = piped
    logged = sorted((entry["site"], entry["round"], entry["value"]) for entry in result.logged)
    assert result.sites == ["no", "007"]
    assert logged == [("007", 0, 22), ("007", 1, 22), ("no", 0, 11), ("no", 1, 11)]
    assert result.model()["w"].shape == (5,)


def test_what_the_code_prints_goes_to_its_own_sites_log(piped):
    command, result = piped
    for site in result.sites:
        printed = [entry["event"] for entry in read_log(result.directory, site) if entry.get("source") == "output"]
        assert printed == [f"stdout of {site}", f"stderr of {site}", f"child of {site}"] * 2
        assert f"stdout of {site}" not in command.out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["nowhere"], "nowhere"),
        (["job", "-n", "1"], "at least 2"),
        (["job", "-n", "2", "--sites", "a,b"], "either -n or --sites"),
        (["job", "--sites", "a,server"], "'server'"),
        (["job", "--set", "swarm.num_round=2"], "num_rounds"),
        (["job", "--data", "missing/{site}"], "missing/site-2 does not exist"),
        (["job", "--data", "missing/{site}"], "give the sites those, as in --sites"),
        (["job", "-w", "."], "not a ccwf workspace"),
    ],
)
def test_bad_usage_exits_with_2_before_anything_is_written(tmp_path, monkeypatch, arguments, complaint):
    write_job(tmp_path)
    monkeypatch.chdir(tmp_path)
    command = inline.ccwf("simulate", *arguments, code=2)
    assert complaint in command.stderr
    assert command.stdout == ""
    assert [path.name for path in tmp_path.iterdir()] == ["job"]
