"""A round of the same Flower app in Flower's own simulation and on ccwf's `pool`.

python -m tests.benchmarks.flower.app_rounds [--nodes N...]

The app is counting_app. A round's time is the median, without the first round. A run whose weights are wrong in any
round fails, as does one over the time limit.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.flower.engines import RunFailed, on_ccwf, on_flower
from tests.benchmarks.measure import duration, round_seconds, table, verdict

APP = Path(__file__).with_name("counting_app")
TARGET = 5


def row(nodes):
    print(f"{nodes:,} nodes", file=sys.stderr)
    rounds = 8 if nodes < 1000 else 4
    with tempfile.TemporaryDirectory() as name:
        run = (APP, nodes, {"nodes": nodes, "num-server-rounds": rounds}, Path(name))
        theirs, ours = (
            round_seconds(files["rounds.jsonl"], rounds + 1, growth=(nodes + 1) / 2)  # the first model is noted too
            for files in (on_flower(*run), on_ccwf(*run, "pool"))
        )
    ratio = theirs / ours
    target = verdict(f"at least {TARGET}", ratio >= TARGET)
    return f"{nodes:,}", duration(ours), duration(theirs), f"{ratio:.1f}", target


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", nargs="+", type=int, default=(100, 1000), metavar="N")
    arguments = parser.parse_args()
    try:
        rows = [row(nodes) for nodes in arguments.nodes]
    except RunFailed as error:
        sys.exit(str(error))
    print(table([("nodes", "round on `pool`", "Flower's round", "Flower's / ours", "target"), *rows]))


if __name__ == "__main__":
    main()
