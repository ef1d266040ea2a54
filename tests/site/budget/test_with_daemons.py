"""One site's budget through the life of a real federation. South has no budget, and takes any code."""

import json
import signal
import time

import pytest

from ccwf import PrivacyCost
from tests.cli import inline
from tests.deployment.cluster import Cluster
from tests.end_to_end.harness import COMPLETED, PATIENCE
from tests.site.budget.private_job import write_private_job

ONE = PrivacyCost(1, 1e-5).rho
RULE = {"epsilon": 1.3, "delta": 1e-5, "patient": False}  # room for 1.62 jobs of epsilon 1


def owner(cluster, command, site="north"):
    return json.loads(inline.ccwf("owner", cluster.kits / site, "--json", "-c", command).stdout)


def figures(cluster, site="north"):
    """What is spent and reserved, in jobs of epsilon 1."""
    budget = owner(cluster, "show_budget", site)
    return round(budget["spent"]["rho"] / ONE, 9), round(budget["reserved"]["rho"] / ONE, 9)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_budget_outlasts_a_kill_a_deletion_a_clone_a_new_name_and_two_jobs_at_once(tmp_path):
    folder = write_private_job(tmp_path)
    hold = tmp_path / "hold"
    with Cluster(tmp_path, ("north", "south")) as cluster:
        cluster.configure("north", max_jobs=2, policy={"code": "ask", "privacy": RULE})
        cluster.configure("south", max_jobs=2)
        admin = cluster.start().connect()

        def refusal(job):
            result = admin.wait_for_job(job, PATIENCE)
            assert result.status == "FINISHED:CAN_NOT_SCHEDULE"
            return str(result.error)

        first = admin.submit_job(folder)
        cluster.daemons["north"].says("waits for approval")
        cost = {"epsilon": 1, "delta": 1e-5, "rho": ONE, "unit": "patient"}
        assert owner(cluster, f"show_job {first}")["privacy"] == cost
        assert figures(cluster) == (0, 0)
        hold.mkdir()
        owner(cluster, f"approve_job {first}")
        wait_until(lambda: len(list(hold.iterdir())) == 2)
        assert figures(cluster) == (0.25, 0.75)

        # Alone this one would fit, and also beside what the first has spent so far.
        assert "unfinished ones have reserved" in refusal(admin.clone_job(first, {"count.eps": 0.9}))

        cluster.stop("north", signal=signal.SIGKILL)
        assert figures(cluster) == (0.25, 0.75)
        admin.abort_job(first)
        admin.wait_for_job(first, PATIENCE)
        cluster.start("north")
        wait_until(lambda: figures(cluster) == (0.25, 0))

        hold.rename(tmp_path / "held")
        admin.resume_job(first)
        assert admin.wait_for_job(first, PATIENCE).status == COMPLETED
        spent, _ = figures(cluster)
        assert spent == 1

        assert "Other jobs have spent" in refusal(admin.clone_job(first))
        admin.delete_job(first)
        wait_until(lambda: not list(cluster.kits.glob("north/jobs/*/code")))
        assert figures(cluster) == figures(cluster, "south") == (1, 0)

        (folder / "job.yaml").write_text((folder / "job.yaml").read_text().replace("name: toy", "name: other"))
        assert "which allows a job of up to epsilon 0.7" in refusal(admin.submit_job(folder))
        assert figures(cluster, "south") == (1, 0)

        shown = inline.ccwf("owner", cluster.kits / "north", "-c", "show_budget").stdout
        assert "budget    epsilon 1.3 at delta 1e-05" in shown
        assert first[:8] in shown
        assert owner(cluster, "show_budget")["left"]["rho"] == pytest.approx(PrivacyCost(1.3, 1e-5).rho - ONE)

        (cluster.kits / "north/budget/account.json").unlink()
        assert "cannot tell what is left" in refusal(admin.submit_job(folder, {"count.eps": 0.1}))
