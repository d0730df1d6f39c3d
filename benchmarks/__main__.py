"""Run one benchmark case and print its report as JSON."""

import argparse
import json
from importlib import import_module
from pathlib import Path

CASES = sorted(path.stem.removesuffix("_case").replace("_", "-") for path in Path(__file__).parent.glob("*_case.py"))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Benchmark tradeground against a peer implementation."
    )
    parser.add_argument("case", choices=CASES)
    case = parser.parse_args().case
    module = import_module(f"benchmarks.{case.replace('-', '_')}_case")
    print(json.dumps({"case": case, **module.run_benchmark()}))


if __name__ == "__main__":
    main()
