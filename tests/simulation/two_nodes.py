"""Start a Ray cluster of two nodes with a core each, and run on it the commands that the arguments give as JSON."""

import json
import subprocess
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    node = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        for command in map(json.loads, sys.argv[1:]):
            subprocess.run([*command, "--backend-config", json.dumps({"address": cluster.address})])
    finally:
        cluster.shutdown()
