"""Time each feature as a whole process, through each interface, on a small input and on ten times the typical one.

Each module of this package is a group. Its `generate_cases(input_directory, is_large)` writes the input files and
yields the cases to time. The cases of one interface run in order in one subdirectory of `input_directory`, so a case
can read the output of an earlier one.
"""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True)
class ScalingCase:
    """One feature at one input size, with its invocation through each interface that offers it."""

    feature: str
    size: str
    command: str | None = None
    """The arguments of `tradeground`."""
    python: str | None = None
    """Python source code, which runs after `import tradeground`."""
    launch: str | None = None
    """The arguments of `accelerate launch`."""


def build_run_case(feature: str, size: str, market: str, agent: str, **config: Any) -> ScalingCase:
    flags = [
        f"--{key.replace('_', '-')}={value}" for key, value in {"market": market, "agent": agent, **config}.items()
    ]
    return ScalingCase(
        feature, size, shlex.join(["run", *flags]), f"tradeground.run({market!r}, {agent!r}, **{config!r})"
    )


def build_training_case(input_directory: Path, learner: str, size: str, output_name: str, **config: Any) -> ScalingCase:
    (input_directory / f"{output_name}.yaml").write_text(yaml.safe_dump(config))
    flags = f"--config ../{output_name}.yaml --out {output_name}"
    launch_module = {"sft": "sft.train", "rl": "rl_finetune.train"}.get(learner)
    launch = f"-m {launch_module} {flags}" if launch_module else None
    python = f"tradeground.train({learner!r}, {output_name!r}, **{config!r})"
    return ScalingCase(f"train {learner}", size, f"train {learner} {flags}", python, launch)
