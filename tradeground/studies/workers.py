"""Run study jobs in this process or in local worker processes. A failed job or a dead worker stops no other job."""

import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import loky

from tradeground.studies.jobs import StudyJob
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info, replace_control_characters, suppress_messages

MAX_RETRIES = 2
"""The number of retries of a job whose process died. A job that raised an exception is not retried."""
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


@dataclass(frozen=True)
class JobFailure:
    error: str


PROCESS_DEATH_FAILURE = JobFailure(f"The job's process died {MAX_RETRIES + 1} times, possibly from lack of memory.")
JobOutcome = Path | JobFailure
JobExecutor = Callable[[Sequence[StudyJob]], list[JobOutcome]]


def count_usable_cores() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(loky.cpu_count(), int(limit)) if limit.isdigit() and int(limit) else loky.cpu_count()


def execute_job(job: StudyJob) -> JobOutcome:
    """Run `job`, and return its run directory or its failure. Local workers and Ray workers both call this."""
    log_info(job.label)
    try:
        with redirect_stdout(sys.stderr), suppress_messages(job.reader_messages):
            return job()
    except (UserError, OSError) as error:
        failure = JobFailure(str(error))
    except (Exception, SystemExit) as error:
        log_info(replace_control_characters(traceback.format_exc()))
        failure = JobFailure(f"{type(error).__name__}: {error}")
    log_info(replace_control_characters(f"{job.label} failed: {failure.error}"))
    return failure


def run_in_processes(jobs: Sequence[StudyJob], process_count: int) -> list[JobOutcome]:
    process_count = min(process_count, len(jobs))
    if process_count <= 1:
        return [execute_job(job) for job in jobs]
    # The cores are divided among the processes, because oversubscribed threads are many times slower.
    thread_count = max(count_usable_cores() // process_count, 1)
    environment = dict.fromkeys(_THREAD_LIMIT_VARIABLES, str(thread_count))
    environment["TTY_COMPATIBLE"] = "0"  # disables progress bars, which would overlap
    # A dead process breaks its whole pool, so each process has its own pool.
    pools = [loky.ProcessPoolExecutor(1, env=environment) for _ in range(process_count)]
    idle_pool_indices = list(range(process_count))
    pending = deque((job_index, 0) for job_index in range(len(jobs)))  # (job_index, retry_count)
    active: dict[Future[JobOutcome], tuple[int, int, int]] = {}  # (pool_index, job_index, retry_count)
    outcomes: list[JobOutcome] = [PROCESS_DEATH_FAILURE] * len(jobs)
    try:
        while pending or active:
            while pending and idle_pool_indices:
                pool_index = idle_pool_indices.pop()
                job_index, retry_count = pending.popleft()
                try:
                    future = pools[pool_index].submit(execute_job, jobs[job_index])
                except BrokenExecutor:
                    pools[pool_index] = loky.ProcessPoolExecutor(1, env=environment)
                    future = pools[pool_index].submit(execute_job, jobs[job_index])
                active[future] = (pool_index, job_index, retry_count)
            for future in wait(active, return_when=FIRST_COMPLETED).done:
                pool_index, job_index, retry_count = active.pop(future)
                idle_pool_indices.append(pool_index)
                try:
                    outcomes[job_index] = future.result()
                except BrokenExecutor:
                    log_info(f"The process of {jobs[job_index].label} died.")
                    if retry_count < MAX_RETRIES:
                        pending.append((job_index, retry_count + 1))
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=bool(active))
    return outcomes
