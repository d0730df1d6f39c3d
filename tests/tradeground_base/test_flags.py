import subprocess
import sys
from pathlib import Path
from typing import Annotated

import pytest
import typer
from pydantic import Field

from tests.support.flags import invoke_command, load_flags
from tradeground.learners import LEARNERS
from tradeground_base.config import COMMA_SEPARATED, BaseConfig
from tradeground_base.errors import UserError
from tradeground_base.flags import get_flag_values


class CostConfig(BaseConfig):
    heading = "Costs"

    stop_loss: float | None = 0.1
    """A fraction of equity."""
    columns: dict[str, str] = Field({})


class ExampleConfig(CostConfig):
    mask: bool = True
    use_cache: bool = False
    seeds: Annotated[tuple[int, ...] | None, COMMA_SEPARATED] = (0, 1)
    market: str
    """A file of bars."""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--stop-loss 0.5", {"stop_loss": 0.5}),
        ("--stop_loss=0.5", {"stop_loss": 0.5}),
        ("--stop_loss -1e-3", {"stop_loss": -0.001}),
        ("--stop-loss null", {"stop_loss": None}),
        ("--no-mask --use-cache", {"mask": False, "use_cache": True}),
        ("--mask false --use_cache=True", {"mask": False, "use_cache": True}),
        ("--mask=0 --use-cache yes", {"mask": False, "use_cache": True}),
        ("--use-cache --no_use_cache", {"use_cache": False}),
        ("--seeds -1,2 --seeds=3", {"seeds": (-1, 2, 3)}),
        ("--seeds 1 --seeds null", {"seeds": None}),
        ("--seeds 1 --seeds null --seeds 2", {"seeds": (2,)}),
        ("--column close=a_b --column=time=c=d", {"columns": {"close": "a_b", "time": "c=d"}}),
        ("--market=--mask", {"market": "--mask"}),
    ],
)
def test_flag_spellings(arguments, expected):
    config = load_flags(ExampleConfig, None, ["--market", "a.csv", *arguments.split()])
    assert config.explicit_values == {"market": "a.csv"} | expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stop-los 1", "Unknown option '--stop-los'. Did you mean '--stop-loss'"),
        ("--no-market", "Unknown option '--no-market'"),
        ("--market", "--market needs a value"),
        ("--market --mask", "--market needs a value"),
        ("--mask=maybe", "--mask must be true or false"),
        ("--mask maybe", "Unexpected argument 'maybe'"),
        ("--no-mask false", "Unexpected argument 'false'"),
    ],
)
def test_invalid_flag_raises_user_error(arguments, message):
    with pytest.raises(UserError, match=message):
        load_flags(ExampleConfig, None, arguments.split())


def test_positional_arguments_mix_with_flags():
    def get_arguments(context: typer.Context, paths: list[Path]):
        return paths, get_flag_values(context)

    arguments = ["--stop-loss", "-1", "a", "--mask", "b", "--market", "c", "--", "--mask=d"]
    paths, values = invoke_command(ExampleConfig, get_arguments, arguments)
    assert paths == [Path("a"), Path("b"), Path("--mask=d")]
    assert values == {"stop_loss": "-1", "mask": True, "market": "c"}


def test_help_groups_flags_and_shows_preset_defaults(tmp_path, capsys):
    preset_path = tmp_path / "preset.yaml"
    preset_path.write_text("stop_loss: 2.0")
    invoke_command(ExampleConfig, lambda: None, ["--help"], preset=str(preset_path))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[lines.index("Settings:") :] == [
        "Settings:",
        "--market VALUE A file of bars. [required]",
        "--mask / --no-mask [default: on]",
        "--use-cache / --no-use-cache [default: off]",
        "--seeds VALUE [default: 0,1]",
        "",
        "Costs:",
        "--stop-loss VALUE A fraction of equity. [default: 2]",
        "--column NAME=VALUE",
    ]


@pytest.mark.parametrize("name", LEARNERS)
def test_registered_learner_has_train_command(cli, name):
    help_text = cli(f"train {name} --help").out
    for key in LEARNERS[name].config_class.model_fields:
        assert "--" + key.replace("_", "-").removesuffix("s") in help_text


def test_root_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "tradeground", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in modules
    assert modules.isdisjoint({"numpy", "pandas", "torch", "yaml", "tradeground_base.config"})
