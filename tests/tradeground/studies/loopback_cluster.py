"""Start a Ray head and two worker nodes on 127.0.0.1, print the address, and kill each node whose ID is on stdin."""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

# Without these Ray opens a socket toward a public DNS server to learn its own address, reports to its developers that
# statistics are off, and asks the metadata services of three clouds which one it runs on.
assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
assert os.environ["RAY_USAGE_STATS_REPORT_URL"] == "none"
assert (Path.home() / "ray_bootstrap_config.yaml").is_file()

node_options = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20, "resources": {"TPU": 0}}
fast_health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
cluster = Cluster()
try:
    cluster.add_node(
        **node_options,
        num_cpus=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config=fast_health_checks,
    )
    workers = [cluster.add_node(**node_options, num_cpus=1, num_gpus=1) for _ in range(2)]
    print(cluster.address, flush=True)
    for line in sys.stdin:
        (worker_to_kill,) = (worker for worker in workers if worker.node_id == line.strip())
        cluster.remove_node(worker_to_kill, allow_graceful=False)
finally:
    cluster.shutdown()
