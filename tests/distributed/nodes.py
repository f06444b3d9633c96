"""A real Ray cluster of two nodes, on loopback."""

import contextlib
import os
from unittest import mock

from symrl.distributed import cluster


@contextlib.contextmanager
def two_nodes():
    """Yields its address, which is also in RAY_ADDRESS meanwhile."""
    import ray
    from ray.cluster_utils import Cluster

    node = {
        "num_cpus": 1,
        "node_ip_address": "127.0.0.1",
        "include_dashboard": False,
        "object_store_memory": 2**27,
        "resources": {"TPU": 0},
    }
    with (
        mock.patch.dict(os.environ, cluster._LOCAL_ENVIRONMENT),
        cluster._on_loopback(),
        cluster._without_api_server(),
    ):
        nodes = Cluster(initialize_head=True, head_node_args=node)
        try:
            nodes.add_node(**node)
            os.environ["RAY_ADDRESS"] = nodes.address
            yield nodes.address
        finally:
            ray.shutdown()
            nodes.shutdown()
