import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.builders import REPOSITORY_ROOT, generate_random_walk, write_bars

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="ray is not installed")
AGENT_SOURCE = """
import os, pathlib, sys, time

class InterruptedAgent:
    def __init__(self):
        if sys.argv[0].endswith("default_worker.py"):
            import ray

            node = ray.get_runtime_context().get_node_id()
            with open("visits", "a") as visits:
                print(node, os.environ["CUDA_VISIBLE_DEVICES"], file=visits)
            if len(pathlib.Path("visits").read_text().splitlines()) == 1:
                time.sleep(600)

    def act(self, observation):
        return len(observation.bars.close) % 2
"""
STUDY_YAML = """
market: bars.csv
folds: 2
agents:
  - {agent: "interrupted.py:InterruptedAgent", gpus: 0.5}
  - {train: dqn, training: {updates: 20, validations: 1}}
  - {agent: macd, tune: {stop_loss: [0.01, 0.05]}}
  - random
"""


@pytest.fixture
def environment():
    with tempfile.TemporaryDirectory() as home:  # a socket's path must be short
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        yield os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none",
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }


def remove_paths(result):
    for agent in result["agents"]:
        del agent["runs"]
        for seed in agent["seeds"]:
            del seed["run"]
    return {key: value for key, value in result.items() if key not in ("page", "boards")}


@needs_ray
def test_ray_study_matches_local_study_after_node_failure(cli, tmp_path, environment):
    write_bars(tmp_path / "bars.csv", generate_random_walk(400))
    (tmp_path / "interrupted.py").write_text(AGENT_SOURCE)
    (tmp_path / "study.yaml").write_text(STUDY_YAML)
    local = cli("study study.yaml --jobs 1 --out local --json").json

    process_options = {"env": environment, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    visits = tmp_path / "visits"
    visits.touch()
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("loopback_cluster.py")], **process_options
    ) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        command = [sys.executable, "-m", "tradeground", "study", "study.yaml", "--ray", address, "--json"]
        with subprocess.Popen(command, **process_options) as study:
            while not visits.read_text() and study.poll() is None:
                time.sleep(0.1)
            node_id = visits.read_text().split()[0]
            print(node_id, file=cluster.stdin, flush=True)
            output = study.stdout.read()
        refused_process = subprocess.run([*command, "--gpus", "2"], **process_options, stderr=subprocess.PIPE)

    cluster_result = json.loads(output)
    assert cluster_result["failures"] == []
    assert remove_paths(cluster_result) == remove_paths(local)
    nodes, gpus = zip(*map(str.split, visits.read_text().splitlines()), strict=True)
    assert (len(set(nodes)), set(gpus)) == (2, {"0"})
    assert len(nodes) > 2  # one job for each fold, and the retry of the killed job
    assert "No node of the cluster has 1 CPUs and 2 GPUs for dqn" in refused_process.stderr


@pytest.mark.parametrize("address", ["local", "auto", "ray://127.0.0.1:10001"])
def test_ray_address_requires_host_and_port(cli, tmp_path, address):
    (tmp_path / "study.yaml").write_text("agents: [cash]")
    assert "HOST:PORT" in cli("study study.yaml --ray", address).error


@needs_ray
def test_unreachable_ray_address_raises(cli, tmp_path):
    (tmp_path / "study.yaml").write_text("agents: [cash]")
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        assert "Cannot join" in cli(f"study study.yaml --ray 127.0.0.1:{unused_socket.getsockname()[1]}").error
