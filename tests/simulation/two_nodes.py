"""Start a Ray cluster of two nodes with a core each, and simulate on it with each of the JSON arguments."""

import json
import sys

from ray.cluster_utils import Cluster

import ccwf

if __name__ == "__main__":
    node = {"num_cpus": 1, "object_store_memory": 80 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        for arguments in map(json.loads, sys.argv[1:]):
            ccwf.simulate(**arguments, backend="ray", backend_config={"address": cluster.address})
    finally:
        cluster.shutdown()
