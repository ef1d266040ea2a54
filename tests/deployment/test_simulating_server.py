"""`ccwf server --simulate`."""

import signal

import pytest
from click.testing import CliRunner

import ccwf
from ccwf.cli import main
from tests.cli import inline
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, PATIENCE, Fifo, files_in, write_job
from tests.support import with_outputs
from tests.support.same_model import model_digests

SITES = ("north", "south")
TASK = """
    def train(weights, ctx):
        ctx.state["seen"] = ctx.state.get("seen", 0) + weights["w"][0]
        ctx.output("seen.txt").write_text(ctx.site)
        print("hello from", ctx.site, "with", ctx.data and ctx.data.name)
        if ctx.round == 1 and ctx.site == ctx.sites[0] and os.path.exists(ctx.params["fifo"]):
            Path(ctx.params["fifo"]).write_text(".")
            signal.pause()
        return toy.train({"w": weights["w"] + ctx.state["seen"]}, ctx)
"""
WORKFLOWS = [{"use": "swarm", "num_rounds": 3, "strategy": "fedavgm"}, {"use": "fedavg", "key_metric": "rising"}]


def says_simulated(output, folder):
    return "simulated" in output.replace(str(folder / "simulated"), "")


def test_a_job_gives_the_same_bytes_deployed_and_simulated(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    job = write_job(tmp_path, TASK, WORKFLOWS, {"fifo": "", "size": 300_000}, sites=list(SITES))
    with Cluster(tmp_path, SITES) as cluster:
        for site in SITES:
            cluster.configure(site, policy={"server_aggregation": True})
        admin = cluster.start().connect()
        deployed = admin.submit_job(job)
        assert admin.wait_for_job(deployed, PATIENCE).error is None
        admin.download_job_result(deployed, tmp_path / "deployed")

        cluster.stop("hub", *SITES)
        cluster.start("hub", options=["--simulate", 5])
        with pytest.raises(ccwf.ConfigError, match="the job is for real sites"):
            admin.clone_job(deployed)
        with pytest.raises(ccwf.NotAuthorized, match=r"has known the server with real sites.*allow_simulation: true"):
            admin.submit_job(job)
        cluster.configure("boss", allow_simulation=True)
        kit = cluster.kits / "boss"
        followed = inline.ccwf("submit", job, "--kit", kit, "--follow")
        for words in ("No real site takes part", "started on 2 simulated sites", "completed (2 simulated sites)"):
            assert words in followed.stderr
        simulated = followed.stdout.strip()
        for command in (f"download_job {{}} {tmp_path / 'simulated'}", "list_jobs {}", "get_job_meta {}"):
            assert says_simulated(inline.ccwf("admin", kit, "-c", command.format(simulated)).stdout, tmp_path)
        with pytest.raises(ccwf.Unreachable, match="north is not connected"):
            admin.get_job_logs(deployed, "north")
        assert not says_simulated(inline.ccwf("admin", kit, "-c", f"get_job_meta {deployed}").stdout, tmp_path)
        assert says_simulated(inline.ccwf("admin", kit, "-c", f"clone_job {simulated}").stdout, tmp_path)

        cluster.stop("hub")
        cluster.start("hub")  # an ended job is still read from the sites that it was for
        assert "hello from north" in admin.get_job_logs(simulated, "north")
        assert admin.download_job_result(simulated, tmp_path / "again").model()["w"].shape == (300_000,)
    assert ccwf.JobResult.load(tmp_path / "simulated").provenance["simulated"] is True
    assert "simulated" not in ccwf.JobResult.load(tmp_path / "deployed").provenance
    assert "on 2 simulated sites" in (tmp_path / "simulated" / "report.html").read_text()
    simulated, deployed = (model_digests(ccwf.JobResult.load(tmp_path / name)) for name in ("simulated", "deployed"))
    assert (simulated, list(simulated)) == (deployed, ["last", "best"])


def test_simulated_jobs_are_operated_like_deployed_ones(tmp_path):
    options = ["--simulate", 4, "--data", tmp_path / "data-{site}"]
    for number in range(1, 5):
        (tmp_path / f"data-site-{number}").mkdir()
    with Cluster(tmp_path, SITES) as cluster, Fifo(tmp_path / "fifo") as fifo:
        admin = cluster.start("hub", options=options).connect()
        assert admin.get_connected_client_list() == ["site-1", "site-2", "site-3", "site-4"]
        with pytest.raises(ccwf.ConfigError, match="needs a process for each site"):
            admin.submit_job(write_job(tmp_path / "script", executor={"script": "task.py"}))
        with pytest.raises(ccwf.ConfigError, match="no links"):
            admin.check_links()

        folder = write_job(tmp_path, TASK, WORKFLOWS[:1], {"fifo": fifo.path}, sites=None)
        job = admin.submit_job(folder)
        fifo.wait()
        queued = admin.get_job_meta(admin.submit_job(folder, {"job.sites": 5}))
        assert (len(queued["sites"]), queued["waiting_for"]) == (5, {"server": "busy with another job"})
        status = CliRunner().invoke(main, ["admin", str(cluster.kits / "boss"), "-c", "check_status"]).output
        assert "Sites simulated: 4" in status and status.count(job[:8]) > 4

        cluster.stop("hub", signal=signal.SIGKILL)
        cluster.start("hub", options=options)
        fifo.wait()
        admin.abort_job(job)
        assert "data-site-5 does not exist" in admin.wait_for_job(queued["job_id"], PATIENCE).error["message"]
        (tmp_path / "fifo").unlink()
        result = admin.wait_for_job(admin.resume_job(job), PATIENCE)
        assert (result.status, [entry["round"] for entry in result.workflows[0]["rounds"]]) == (COMPLETED, [0, 1, 2])
        assert [event["kind"] for event in result.events] == ["server_restarted", "resumed"]

        assert "hello from site-4 with data-site-4" in admin.get_job_logs(job, "site-4")
        with pytest.raises(ccwf.ConfigError, match="has no site"):
            admin.get_job_logs(job, "..")
        with pytest.raises(ccwf.NotAuthorized):
            cluster.connect("member").download_job_result(job, tmp_path / "refused")
        assert admin.download_job_result(job, tmp_path / "out", files=True).model()["w"].shape == (1000,)
        written = {f"{site}/seen.txt": site.encode() for site in result.sites}
        assert files_in(tmp_path / "out" / "files") == written
        admin.delete_job(job)
        assert [path.name for path in (cluster.kits / "hub" / "jobs" / job).iterdir()] == ["files"]
        assert files_in(cluster.kits / "hub" / "jobs" / job / "files") == written

        failed = admin.submit_job(with_outputs.write(tmp_path / "with outputs"), {"fail": True})
        assert admin.wait_for_job(failed, PATIENCE).error["workflow"] == "table"
        never_fetched = admin.clone_job(failed)
        assert sorted(admin.download_job_result(failed, tmp_path / "outputs").output("table")) == with_outputs.FILES
        admin.wait_for_job(never_fetched, PATIENCE)
        admin.delete_job(never_fetched)
        kept = files_in(cluster.kits / "hub" / "jobs" / never_fetched / "outputs")
        assert kept == files_in(tmp_path / "outputs" / "outputs")


def test_the_options_of_a_simulation_need_simulate():
    outcome = CliRunner().invoke(main, ["server", "kit", "--cpus-per-site", "1"])
    assert (outcome.exit_code, "--cpus-per-site needs --simulate" in outcome.output) == (2, True)
