"""Score a model on the held-out records: python score.py MODEL DATA [SEED]

This reads all four files directly, which only public data allows. A private job hands over no exact score.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from task import load, logits

import ccwf

SITES = ("cleveland", "hungarian", "switzerland", "va")

if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    weights = load_file(sys.argv[1])
    seed = int(sys.argv[3]) if sys.argv[3:] else 0
    parts = [load(ccwf.Context(site=site, data=Path(sys.argv[2]), job_seed=seed))["test"] for site in SITES]
    is_right = np.concatenate([(logits(weights, x) > 0) == y for x, y in parts])
    print(f"accuracy {is_right.mean():.3f} on {len(is_right)} held-out patients")
