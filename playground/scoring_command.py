"""Format the command that evaluates a trained agent on data after its training period."""

import shlex
from datetime import UTC
from pathlib import Path
from typing import Any

import numpy as np

from playground.config import ExecutionConfig
from tradeground_base.artifacts import ArtifactManifest, read_manifest
from tradeground_base.config import BaseConfig, select_identity_values
from tradeground_base.errors import UserError
from tradeground_data.market import Market
from tradeground_data.source import MarketSource


def format_scoring_hint(agent_directory: Path) -> str:
    """Return a `run` command with the data, venue and cost flags of the training.

    Risk limits and the prompt config are omitted, because they are loaded from the agent's manifest.
    """
    manifest = read_manifest(agent_directory)
    source_values = _select_non_default_values(manifest, MarketSource)
    source = MarketSource.parse_values(source_values)
    source_values.pop("market", None)
    # A bare name such as `cash` would select the rule, and not the directory of that name.
    agent = f"./{agent_directory}" if len(agent_directory.parts) == 1 else str(agent_directory)
    command = ["tradeground", "run", "--agent", agent, "--market", source.market]
    command += _format_flags(source_values | _select_non_default_values(manifest, ExecutionConfig))

    heading = "Score it:"
    if not source.is_simulated:
        market = _try_load_market(source)
        simulator_seed = market.planted.seed if market and market.planted else None
        end_times = [span.end for span in manifest.trained_on if span.simulator_seed == simulator_seed]
        if end_times:
            start = max(end_times).astimezone(UTC).replace(tzinfo=None)
            command += ["--start", start.isoformat().removesuffix("T00:00:00")]
            if market and market.clock.time[-1] < np.datetime64(start):
                heading = f"It was trained up to the last bar of {source.market}. Add later data, and then score it:"
    return f"{heading}\n  {shlex.join(command)}"


def _try_load_market(source: MarketSource) -> Market | None:
    """Return None if the data has moved, or its path is relative to another working directory."""
    try:
        return source.load_market()
    except (UserError, OSError):
        return None


def _select_non_default_values(manifest: ArtifactManifest, config_class: type[BaseConfig]) -> dict[str, Any]:
    values = {key: value for key, value in manifest.config.items() if key in config_class.model_fields}
    return select_identity_values(config_class, values)


def _format_flags(values: dict[str, Any]) -> list[str]:
    """Return the arguments that a `ConfigCommand` parses into `values`."""
    arguments = []
    for key, value in values.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, dict):
            for item_name, item_value in value.items():
                arguments += [f"--{name.removesuffix('s')}", f"{item_name}={item_value}"]
        elif isinstance(value, list):
            arguments += [f"--{name}", ",".join(map(str, value))]
        else:
            arguments += [f"--{name}", "null" if value is None else str(value)]
    return arguments
