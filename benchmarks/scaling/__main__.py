"""python -m benchmarks.scaling GROUP [small|large]"""

import importlib
import json
import pkgutil
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import scaling

_ARGUMENT_BUILDERS = {
    "command": lambda text: ["-m", "tradeground", *shlex.split(text)],
    "python": lambda text: ["-c", f"import tradeground\n{text}"],
    "launch": lambda text: ["-m", "accelerate.commands.launch", *shlex.split(text)],
}


def measure_process(arguments: list[str], working_directory: Path) -> dict[str, float]:
    working_directory.mkdir(exist_ok=True)
    # GNU time is the parent, because a direct child would inherit this process's peak memory.
    peak_memory_path = working_directory / "peak.txt"
    start_time = time.perf_counter()
    command = ["time", "--format=%M", f"--output={peak_memory_path}", sys.executable, *arguments]
    process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(f"{shlex.join(arguments)} failed:\n{process.stderr[-3000:]}")
    return {"seconds": round(seconds, 2), "peak_gb": round(int(peak_memory_path.read_text()) / 2**20, 2)}


def run_case(case: scaling.ScalingCase, input_directory: Path) -> None:
    """Print one JSON line for each interface that offers `case`."""
    for interface, build_arguments in _ARGUMENT_BUILDERS.items():
        if invocation := getattr(case, interface):
            metrics = measure_process(build_arguments(invocation), input_directory / interface)
            print(json.dumps({"feature": case.feature, "size": case.size, "by": interface, **metrics}), flush=True)


def main(group: str = "", *sizes: str) -> None:
    groups = [module.name for module in pkgutil.iter_modules(scaling.__path__) if module.name != "__main__"]
    if group not in groups or not {*sizes} <= {"small", "large"}:
        sys.exit(f"{__doc__}\nGROUP is one of: {', '.join(groups)}")
    group_module = importlib.import_module(f"benchmarks.scaling.{group}")
    for size in sizes or ("small", "large"):
        with tempfile.TemporaryDirectory() as temporary_directory:
            input_directory = Path(temporary_directory)
            for case in group_module.generate_cases(input_directory, size == "large"):
                run_case(case, input_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
