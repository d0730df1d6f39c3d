"""Each GPU path, checked against its CPU result or a known answer, and then timed. It downloads nothing."""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_dqn, gpu_env, gpu_llm


def run_benchmark() -> dict[str, Any]:
    """Return the report of each measurement, with the peer and the ratio of the one that compares worst."""
    if not torch.cuda.is_available():
        sys.exit("The gpu case needs a CUDA GPU, and torch finds none.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)

        @cache
        def get_trader() -> str:
            return gpu_llm.train_random_trader(directory)

        measurements: dict[str, Callable[[], dict[str, Any]]] = {
            "env_4096": lambda: gpu_env.measure_environment(4096),
            "env_1048576": lambda: gpu_env.measure_environment(2**20),
            "env_scenarios": lambda: gpu_env.measure_scenarios(2**20),
            "scoring": lambda: gpu_env.measure_scoring(1024),
            "dqn_updates": gpu_dqn.measure_updates,
            "dqn_loop": gpu_dqn.measure_training_loop,
            "dqn_training": lambda: gpu_dqn.measure_dqn_training(directory),
            "ensemble_training": lambda: gpu_dqn.measure_ensemble_training(directory),
            "decoding_check": lambda: gpu_llm.check_decoding(get_trader()),
            "decisions": lambda: gpu_llm.measure_decisions(get_trader()),
            "long_completions": lambda: gpu_llm.measure_long_completions(get_trader()),
            "sft": lambda: gpu_llm.measure_sft(get_trader()),
        }
        reports = {}
        for name, run_measurement in measurements.items():
            reports[name] = run_measurement()
            print(name, json.dumps(reports[name]), file=sys.stderr, flush=True)
            torch.cuda.empty_cache()
    slowest = min((report for report in reports.values() if "ratio" in report), key=lambda report: report["ratio"])
    return {"peer": slowest["peer"], "ratio": slowest["ratio"], "device": torch.cuda.get_device_name(), **reports}
