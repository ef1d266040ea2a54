"""Train each site alone for as many epochs as the job does, and score it on all sites' test data."""

import argparse
import re
from pathlib import Path

import numpy as np
import task
import yaml

import ccwf


class Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as ccwf does."""


Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))


def main() -> None:
    job = yaml.load(Path(__file__).with_name("job.yaml").read_text(encoding="utf-8"), Loader)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=job["seed"], metavar="N", help="as job.seed (default %(default)s)")
    parser.add_argument("--sites", type=int, default=job["sites"], metavar="N", help="how many (default %(default)s)")
    args = parser.parse_args()
    if args.seed < 0 or args.sites < 1:
        parser.error("--seed must be at least 0, and --sites at least 1")

    rounds = job["workflows"][0]["num_rounds"]
    sites = tuple(f"site-{number}" for number in range(1, args.sites + 1))
    params = job["params"] | {"split": "test"}
    contexts = [ccwf.Context(site=site, sites=sites, params=params, job_seed=args.seed) for site in sites]
    rng = np.random.default_rng(args.seed)

    print(f"Each site alone for {rounds * job['params']['epochs']} epochs, scored on all sites' test data:")
    for ctx in contexts:
        ctx.seed = int(rng.integers(2**31))
        weights = task.initial_model(ctx)
        for _ in range(rounds):
            ctx.seed = int(rng.integers(2**31))
            weights.update(task.train(weights, ctx).weights or {})
        scores = [task.evaluate(weights, other) for other in contexts]
        accuracy = np.average([s.metrics["accuracy"] for s in scores], weights=[s.examples for s in scores])
        print(f"  {ctx.site}  accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
