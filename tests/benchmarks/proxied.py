"""The share of a 100 Mbit/s link that a transfer uses by way of tinyproxy and nginx. It needs root.

python -m tests.benchmarks.proxied
"""

import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

from tests.end_to_end.harness import write_job
from tests.websocket.hospitals import BEHIND_PROXY, Hospitals, what_is_missing

MBIT = 100
MIB = 96
ROUNDS = 3
TARGET = 0.85


def transfer_seconds(scratch):
    """Two sites in a cycle. Each waits for a whole model, which goes up one link and down the other."""
    workflows = [{"use": "cyclic", "num_rounds": ROUNDS}]
    job = write_job(scratch, "", workflows, {"size": MIB * 2**18}, sites=list(BEHIND_PROXY))
    with Hospitals(scratch) as hospitals:
        hospitals.start_server()
        hospitals.start_nginx()
        hospitals.start_proxy()
        for site in BEHIND_PROXY:
            hospitals.limit(site, MBIT)
            hospitals.start_site(site).says("is connected")
        submitted = hospitals.as_admin("submit", job, "--kit", hospitals.kits / "boss")
        followed = hospitals.console(f"watch_job {re.search('[0-9a-f-]{36}', submitted.out)[0]}")
    rounds = [event for event in map(json.loads, followed.out.splitlines()) if event["type"] == "RoundFinished"]
    return [event["record"]["contributors"]["south"]["seconds"]["transfer"] for event in rounds]


def main():
    if missing := what_is_missing():
        print(f"Not measured: {missing}.")
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        shares = [MIB * 2**20 * 8 / seconds / (MBIT * 1e6) for seconds in transfer_seconds(Path(scratch))]
    median = statistics.median(shares)
    each = ", ".join(f"{share:.1%}" for share in shares)
    print(f"A transfer of {MIB} MiB uses {median:.1%} of {MBIT} Mbit/s (the median of {each}). Target: {TARGET:.0%}.")
    return int(median < TARGET)


if __name__ == "__main__":
    sys.exit(main())
