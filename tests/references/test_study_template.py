"""`ccwf new --template study`, in memory and deployed."""

import re
import shlex

import pytest

from ccwf.cli import main
from ccwf.job.files.bundle import files_of, make_bundle
from ccwf.report.html.page import write_report
from ccwf.testing import run_job
from tests.cli import inline
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, files_in


@pytest.fixture
def printed_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shlex.split(inline.ccwf("new", "my trial", "--template", "study").stdout.splitlines()[-1])[1:]


def test_the_printed_command_runs_all_four_workflows_on_the_invented_patients(printed_command, tmp_path):
    job = tmp_path / "my trial"
    assert set(files_of(make_bundle(job).data)) == {"README.md", "job.yaml"}
    (job / "job.yaml").write_text(re.sub("(?m)^  # ", "  ", (job / "job.yaml").read_text()))
    given = main.commands["simulate"].make_context("simulate", printed_command[1:]).params
    result = run_job(given["job"].absolute(), sites=given["count"], data=tmp_path / given["data"])
    assert list(result.output("statistics")["groups"]) == list(result.output("kaplan_meier")["groups"])
    for fit in ("glm", "cox"):
        drug = result.output(fit)["coefficients"]["treatment[drug]"]
        assert drug["low"] < -0.6 < drug["high"] < 0.6  # the effect with which the patients were invented


def test_it_describes_any_files_as_it_is_and_a_download_has_the_same_tables(printed_command, tmp_path):
    sites = ("north", "south", "west")
    for site in sites:
        rows = (f"{site} person {n};{40 + n % 30};{['=1+1', '1-2'][n % 2]}\n" for n in range(60))
        (tmp_path / f"{site}.csv").write_text("Name;Höhe;Stufe\n" + "".join(rows))
    write_report(run_job(tmp_path / "my trial", sites=sites, data=tmp_path / "{site}.csv"), tmp_path / "run")
    tables = files_in(tmp_path / "run" / "report-tables")
    assert """"Stufe","'=1+1",180,90,50.0""" in tables["statistics/characteristics.csv"].decode()
    assert b"person" not in b"".join(tables.values())

    with Cluster(tmp_path / "cluster", sites) as cluster:
        for site in sites:
            cluster.configure(site, data=str(tmp_path / f"{site}.csv"), policy={"code": "builtin"})
        admin = cluster.start().connect("boss")
        job = admin.submit_job(tmp_path / "my trial")
        assert admin.wait_for_job(job, 60).status == COMPLETED
        admin.download_job_result(job, tmp_path / "out")
    assert files_in(tmp_path / "out" / "report-tables") == tables
    page = (tmp_path / "out" / "report.html").read_bytes()
    assert "Höhe, mean (SD)".encode() in page
    inline.ccwf("report", tmp_path / "out")
    assert (tmp_path / "out" / "report.html").read_bytes() == page
