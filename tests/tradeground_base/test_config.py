from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

from playground.scoring_command import format_scoring_hint
from tests.support.flags import load_flags
from tradeground_base.artifacts import MANIFEST_FILENAME, ArtifactManifest
from tradeground_base.config import COMMA_SEPARATED, REPEATABLE, BaseConfig, read_yaml
from tradeground_base.errors import UserError, make_unknown_name_error
from tradeground_base.files import write_json
from tradeground_base.provenance import DataRange


class CostConfig(BaseConfig):
    heading = "Costs"

    fee: float | None = 0.001
    """The fee of each trade."""
    columns: dict[str, str] = Field({})


class RunExampleConfig(CostConfig):
    mask: bool = True
    seeds: Annotated[tuple[int, ...], COMMA_SEPARATED] = (0, 1)
    market: str
    """A file of bars."""


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "mine.yaml").write_text("market: a.csv\nfee: 0.5\nseeds: [7]\n")
    return tmp_path / "mine.yaml"


def test_flags_override_file_and_defaults(config_path):
    arguments = ["--fee=null", "--no-mask", "--column", "close=a=b", "--column", "alone"]
    expected = RunExampleConfig(market="a.csv", fee=None, mask=False, seeds=(7,), columns={"close": "a=b", "": "alone"})
    assert load_flags(RunExampleConfig, config_path, arguments) == expected


def test_error_names_file_only_for_file_values(config_path):
    with pytest.raises(UserError, match=r"^fee: write a fraction"):
        load_flags(RunExampleConfig, config_path, ["--fee", "0.1%"])
    config_path.write_text("market: a.csv\nseeds: [x]\n")
    with pytest.raises(UserError, match=r"mine\.yaml: seeds\.0: "):
        load_flags(RunExampleConfig, config_path, ["--fee", "0"])


def test_missing_required_field_error_names_flag():
    with pytest.raises(UserError, match=r"Give --market\. A file of bars\.$"):
        load_flags(RunExampleConfig, None, [])


def test_local_file_takes_precedence_over_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_yaml(Path("configs/grpo.yaml"))["algorithm"] == "grpo"
    with pytest.raises(UserError, match=r"The presets are: .*grpo\.yaml"):
        read_yaml(Path("configs/gpro.yaml"))
    Path("configs").mkdir()
    Path("configs/grpo.yaml").write_text("steps: 1")
    assert read_yaml(Path("configs/grpo.yaml")) == {"steps": 1}


def test_name_suggestion_ignores_case():
    assert "Did you mean 'macd'?" in str(make_unknown_name_error("agent", "MACD", ["cash", "macd"]))


@pytest.mark.parametrize(
    ("market", "seed", "hour", "expected_suffix"),
    [
        ("my bars.csv", None, 0, "'my bars.csv' --start 2024-01-01"),
        ("btc", None, 5, "btc --start 2024-01-01T05:00:00"),
        ("sim:easy", 10**6, 0, "sim:easy"),
    ],
)
def test_scoring_hint_starts_at_training_end(tmp_path, market, seed, hour, expected_suffix):
    start = datetime(2020, 1, 1, tzinfo=UTC)
    end = datetime(2024, 1, 1, hour, tzinfo=UTC)
    data_range = DataRange(market=market, start=start, end=end, simulator_seed=seed)
    manifest = ArtifactManifest(kind="dqn", config={"market": market}, hashes={}, trained_on=(data_range,))
    write_json(tmp_path / MANIFEST_FILENAME, manifest.model_dump(mode="json"))
    assert format_scoring_hint(tmp_path).endswith(f" --market {expected_suffix}")


class ExampleConfig(BaseConfig):
    seeds: Annotated[list[int], COMMA_SEPARATED] | None = None
    targets: Annotated[tuple[float, ...] | None, COMMA_SEPARATED] = None
    assets: Annotated[str | None, REPEATABLE] = None
    fee: float = 0.0


def read_text_as_yaml(tmp_path, text):
    path = tmp_path / "config.yaml"
    path.write_text(text)
    return read_yaml(path)


def build_alias_chain(first_value, template, length):
    lines = [f"k0: &k0 {first_value}"]
    lines += [f"k{index + 1}: &k{index + 1} " + template.replace("@", f"*k{index}") for index in range(length)]
    return "\n".join(lines)


def test_repeated_flag_extends_list():
    arguments = ["--seeds", "0", "--targets=-1", "--seeds", "1,2", "--targets=1", "--assets=A", "--assets=B"]
    assert load_flags(ExampleConfig, None, arguments) == ExampleConfig(seeds=[0, 1, 2], targets=(-1, 1), assets="A,B")


def test_repeated_scalar_flag_takes_last_value_and_logs_it(capsys):
    assert load_flags(ExampleConfig, None, ["--fee=0.1", "--fee=0.2"]).fee == 0.2
    assert "--fee takes one value: '0.2' replaces '0.1'" in capsys.readouterr().err


def test_anchors_and_merge_keys_load(tmp_path):
    text = "base: &base {fee: 1, end: 2024-01-01}\nagents: [&cheap {<<: *base, fee: 0}]\nlast: {<<: *cheap}"
    cheap = {"fee": 0, "end": "2024-01-01"}
    assert read_text_as_yaml(tmp_path, text) == {"base": cheap | {"fee": 1}, "agents": [cheap], "last": cheap}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        pytest.param(build_alias_chain("x", "[@, @, @]", 30), "100,000 values", id="sequence aliases"),
        pytest.param(build_alias_chain("{a: 1}", "{<<: [@, @, @]}", 20), "100,000 values", id="merge keys"),
        pytest.param(build_alias_chain("x" * 10_000, "[@, @]", 12), "10,000,000 characters", id="string aliases"),
        pytest.param(build_alias_chain("x", "[[[@]]]", 30), "50 levels", id="depth through aliases"),
        pytest.param("a: " + "[" * 5000, "50 levels", id="depth"),
        pytest.param("a: &a [*a]", "inside its own anchor", id="cycle"),
        pytest.param("#" * 1_000_001, "1,000,000 bytes", id="size"),
        pytest.param("a: 1" + ":1" * 100, "100 characters", id="long number"),
        ("a: !!bool maybe", "not valid YAML"),
        ("a: !!timestamp [1]", "not valid YAML"),
        ("a: !!binary /w==", "not valid YAML"),
        ("a: 1\na: 2", "'a' is set twice"),
    ],
)
def test_invalid_yaml_is_rejected(tmp_path, text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_text_as_yaml(tmp_path, text)
