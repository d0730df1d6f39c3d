"""Run study jobs on an existing Ray cluster. This module never starts one."""

import logging
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from tradeground.studies.jobs import StudyJob
from tradeground.studies.workers import MAX_RETRIES, PROCESS_DEATH_FAILURE, JobFailure, JobOutcome, execute_job
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
try:
    import ray
    from ray._private import ray_constants
except ImportError:
    raise UserError("--ray needs Ray: pip install 'tradeground[ray]'") from None


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    # Otherwise Ray replaces a loopback address by one that it finds with a socket toward a public DNS server.
    # Its own switch, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, has no effect once Ray is imported.
    ray_constants.ENABLE_RAY_CLUSTER = False
    if ray.is_initialized():
        raise UserError("This process is connected to Ray already. Call ray.shutdown() first.")
    with redirect_stdout(sys.stderr):  # Ray logs a node's death to standard output, even during shutdown
        try:
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()  # Ray retries for minutes
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, OverflowError) as error:
            raise UserError(f"Cannot join a Ray cluster at {address} from this machine: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def run_on_cluster(jobs: Sequence[StudyJob]) -> list[JobOutcome]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for job in jobs:  # Ray would wait indefinitely for a suitable node
        if not any(node.get("CPU", 0) >= job.cpus and node.get("GPU", 0) >= job.gpus for node in nodes):
            raise UserError(f"No node of the cluster has {job.cpus} CPUs and {job.gpus:g} GPUs for {job.agent.label}.")
    pending = {_submit_job(job): index for index, job in enumerate(jobs)}
    outcomes: list[JobOutcome] = [PROCESS_DEATH_FAILURE] * len(jobs)
    while pending:
        (finished_task,), _ = ray.wait(list(pending))
        index = pending.pop(finished_task)
        try:
            outcomes[index] = ray.get(finished_task)
        except ray.exceptions.RayTaskError as error:
            outcomes[index] = JobFailure(f"{type(error.cause).__name__}: {error.cause}")
        except ray.exceptions.RayError as error:
            log_info(str(error))
        state = "failed" if isinstance(outcomes[index], JobFailure) else "done"
        log_info(f"{len(jobs) - len(pending)}/{len(jobs)} {state}: {jobs[index].label}")
    return outcomes


def _submit_job(job: StudyJob) -> "ray.ObjectRef":
    # With `num_gpus` set here and not in `options`, Ray ends the worker after the job, which frees GPU memory.
    task = ray.remote(num_cpus=job.cpus, num_gpus=job.gpus, max_retries=MAX_RETRIES)(_execute_in_directory)
    return task.remote(Path.cwd(), job)


def _execute_in_directory(directory: Path, job: StudyJob) -> JobOutcome:
    """Run `job` in the study's working directory, to which its paths are relative."""
    os.chdir(directory)
    return execute_job(job)
