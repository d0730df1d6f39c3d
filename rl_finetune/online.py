"""The online loop. Each cycle collects runs, retrains the PRM and the ORM, self-trains the policy by rejection
sampling, and trains it by RL once for each candidate set of reward weights or of layers. The candidate with the
highest validation return starts the next cycle.

Each stage has its own resumable output directory, so the loop is resumable too.
"""

import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from peft import LoraConfig
from pydantic_core import to_jsonable_python
from transformers import AutoConfig

from playground.config import BacktestConfig, RiskLimitsConfig
from playground.engine.stepping import validate_env_device
from playground.scenario import TradingScenario
from playground.training_data import get_bar_open_time
from reward_models.config import OrmConfig, PrmConfig
from reward_models.orm_training import train_orm
from reward_models.outcomes import RewardHorizonConfig
from reward_models.prm_training import train_prm
from rl_finetune.config import RlConfig
from rl_finetune.finetune import (
    compute_input_hashes,
    get_serving_values,
    inherit_parent_config,
    run_format_warmup,
    train_rl,
)
from rl_finetune.online_config import ONLINE, OnlineConfig
from tradeground_base.artifacts import (
    CHECKSUMS_FILENAME,
    MANIFEST_FILENAME,
    RESULT_FILENAME,
    RUNS_DIRECTORY,
    read_result,
)
from tradeground_base.config import BaseConfig, get_operational_keys
from tradeground_base.errors import UnusableTrainingError, UserError
from tradeground_base.files import LOCK_FILENAME
from tradeground_base.hub_cards import CARD_FILENAME
from tradeground_base.output_directory import open_artifact
from tradeground_base.progress import log_info
from tradeground_base.training_log import (
    LOG_NAMES,
    MAIN_METRICS,
    METRICS_FILENAME,
    SAMPLES_FILENAME,
    LogDestination,
    TrainingLog,
    open_training_log,
    read_log_rows,
)
from tradeground_data.market import Market
from tradeground_data.simulator.config import MIN_TRAINING_SEED
from tradeground_data.source import MarketSource
from tradeground_llm.finetuning import build_finetuning_manifest
from tradeground_llm.model_files import read_base_model_name, resolve_model_directory
from trajectories.model_card import finish_finetuning

_EPISODE_STEPS = 32
_LOG_WEIGHT_STD = 0.7
_POLICY_GRADIENT_KEYS = ("level", "group_size", "branch", "exploration", "iterations", "kl")
# The ORM learns from different rollouts of the same episode, so each cycle collects two runs.
_COLLECTION_SEEDS = (0, 1)
_UNCOPIED_NAMES = (MANIFEST_FILENAME, RESULT_FILENAME, CHECKSUMS_FILENAME, LOCK_FILENAME, CARD_FILENAME, *LOG_NAMES)

RunCollector = Callable[[dict[str, Any], Market, Path], Path]
"""`(run_values, market, output_directory)`: stores a backtest with these config values, and returns its directory."""


@dataclass(frozen=True)
class _CollectionPeriod:
    market_spec: str
    scenario: TradingScenario


@dataclass(frozen=True)
class _Trial:
    candidate: int
    weights: dict[str, float]
    layers: tuple[int, ...]
    """The blocks that were trained. Empty for all."""
    validation_return: float | None
    """None if the training ended unusable."""


def run_online_loop(
    config: OnlineConfig, collect_run: RunCollector, out: Path | None = None, root: Path = RUNS_DIRECTORY
) -> Path:
    validate_env_device(config.env_device)
    config = inherit_parent_config(config)
    split = config.build_split()
    periods = [_build_collection_period(config, split.training, cycle) for cycle in range(config.cycles)]
    data_ranges = (
        split.training.data_range,
        split.validation.data_range,
        *(period.scenario.data_range for period in periods),
    )
    # The nested configs have operational fields too.
    overrides = {
        "prm_training": _omit_operational_values(PrmConfig, config.prm_training),
        "orm_training": _omit_operational_values(OrmConfig, config.orm_training),
    }
    hashes = compute_input_hashes(config, split)
    manifest = build_finetuning_manifest(
        ONLINE, config, hashes, data_ranges, overrides, style=get_serving_values(config)
    )
    with open_artifact(manifest, [ONLINE, split.training.market.name], out, root) as artifact:
        if not artifact.is_finished:
            # A step is one candidate. Each stage shows its own bar, and reports to the trackers itself.
            step_count = config.cycles * config.candidates + (config.layer_ranges if config.layer_ranges > 1 else 0)
            resumed_step = _find_last_logged_step(artifact.directory)
            destination = LogDestination(artifact.directory)
            with open_training_log(destination, "Online loop", step_count, resumed_step, has_bar=False) as log:
                _run_cycles(config, periods, collect_run, artifact.directory, log)
    return artifact.directory


def _omit_operational_values(config_class: type[BaseConfig], values: dict[str, Any]) -> dict[str, Any]:
    return to_jsonable_python(values, exclude=get_operational_keys(config_class))


def _run_cycles(
    config: OnlineConfig,
    periods: list[_CollectionPeriod],
    collect_run: RunCollector,
    output_directory: Path,
    log: TrainingLog,
) -> None:
    policy_path = run_format_warmup(config, output_directory).model
    layer_ranges = _split_layers(config, policy_path)
    weights = config.weights
    layers = config.layers
    all_trials: list[dict[str, Any]] = []
    all_runs: list[str] = []
    for cycle, period in enumerate(periods):
        log_info(f"Cycle {cycle + 1} of {config.cycles}.")
        cycle_directory = output_directory / f"cycle-{cycle + 1}"

        cycle_runs = []
        for seed in _COLLECTION_SEEDS:
            run_values = _build_run_values(config, policy_path, period, seed)
            cycle_runs.append(str(collect_run(run_values, period.scenario.market, cycle_directory / f"run-{seed}")))
        all_runs += cycle_runs

        rl_values = config.model_dump(include=set(RlConfig.model_fields))
        rl_values |= _train_reward_models(config, weights, all_runs, cycle_directory)
        rl_values |= {"memory_runs": cycle_runs if config.memory else [], "model": policy_path, "layers": layers}
        if config.rejection_steps:
            rejection_config = _build_rejection_config(config, rl_values | _convert_weights_to_fields(weights))
            self_trained_path = train_rl(rejection_config, cycle_directory / "rejection")
            rl_values |= {"memory_runs": [], "model": str(self_trained_path)}  # its memory has the runs

        trials: list[_Trial] = []
        train_candidate = partial(_train_candidate, rl_values, cycle_directory, log, len(all_trials))
        for candidate_weights in _sample_candidate_weights(weights, config, cycle):
            trials.append(train_candidate(len(trials) + 1, candidate_weights, layers))
        weights = _select_best_trial(trials).weights
        for candidate_layers in layer_ranges if cycle == 0 else ():
            trials.append(train_candidate(len(trials) + 1, weights, candidate_layers))
        best_trial = _select_best_trial(trials)
        layers = best_trial.layers
        policy_path = str(cycle_directory / f"candidate-{best_trial.candidate}")
        all_trials += [{"cycle": cycle + 1, **asdict(trial)} for trial in trials]

    for path in Path(policy_path).iterdir():
        if path.name not in _UNCOPIED_NAMES:
            shutil.copyfile(path, output_directory / path.name)
    result = {"validation_return": best_trial.validation_return, "weights": weights, "layers": layers}
    result |= {key: value for key, value in (read_result(Path(policy_path)) or {}).items() if key.startswith("gate_")}
    finish_finetuning(output_directory, result | {"trials": all_trials})


def _train_candidate(
    rl_values: dict[str, Any],
    cycle_directory: Path,
    log: TrainingLog,
    earlier_trial_count: int,
    number: int,
    weights: dict[str, float],
    layers: tuple[int, ...],
) -> _Trial:
    rl_config = RlConfig.parse_values(rl_values | _convert_weights_to_fields(weights) | {"layers": layers})
    directory = cycle_directory / f"candidate-{number}"
    try:
        validation_return = (read_result(train_rl(rl_config, directory)) or {})["validation_return"]
    except UnusableTrainingError as error:
        log_info(f"Candidate {number} is excluded. {error}")
        validation_return = None

    step = earlier_trial_count + number
    if step > _find_last_logged_step(cycle_directory.parent):  # a resumed loop passes through its finished stages
        rows = read_log_rows(directory / METRICS_FILENAME)
        last_metrics = {name: value for row in rows for name, value in row.items() if name in MAIN_METRICS}
        samples = read_log_rows(directory / SAMPLES_FILENAME)[-1:]
        log.log_samples(step, [sample | {"step": step} for sample in samples])
        log.log_metrics(step, last_metrics | {"validation_score": validation_return})
    return _Trial(number, weights, layers, validation_return)


def _find_last_logged_step(output_directory: Path) -> int:
    return max((row["step"] for row in read_log_rows(output_directory / METRICS_FILENAME)), default=0)


def _select_best_trial(trials: list[_Trial]) -> _Trial:
    """A tie goes to the earliest trial, which has the settings that were best so far."""
    scores = {
        index: trial.validation_return for index, trial in enumerate(trials) if trial.validation_return is not None
    }
    if not scores:
        raise UnusableTrainingError(f"The online loop is unusable: all {len(trials)} candidates of a cycle failed.")
    return trials[max(scores, key=scores.__getitem__)]


def _build_rejection_config(config: OnlineConfig, rl_values: dict[str, Any]) -> RlConfig:
    """Return `rl_values` with the algorithm and the defaults of rejection sampling."""
    values = {key: value for key, value in rl_values.items() if key not in _POLICY_GRADIENT_KEYS}
    if config.group_size > 1:
        values["group_size"] = config.group_size
    values |= {"algorithm": "rejection", "steps": config.rejection_steps, "trade_gate": False}
    return RlConfig.parse_values(values)


def _split_layers(config: OnlineConfig, policy_path: str) -> list[tuple[int, ...]]:
    """Split the trainable blocks into `config.layer_ranges` consecutive ranges. One range needs no search."""
    if config.layer_ranges == 1:
        return []
    directory = resolve_model_directory(policy_path)
    base_model_name = read_base_model_name(directory)
    adapter_layers = LoraConfig.from_pretrained(str(directory)).layers_to_transform if base_model_name else None
    model_config = AutoConfig.from_pretrained(resolve_model_directory(base_model_name or policy_path))
    block_indices = np.ravel(config.layers or adapter_layers or range(model_config.get_text_config().num_hidden_layers))
    if config.layer_ranges > len(block_indices):
        raise UserError(
            f"layer_ranges must be at most {len(block_indices)}, the number of trainable blocks "
            f"(got {config.layer_ranges})."
        )
    return [tuple(indices.tolist()) for indices in np.array_split(block_indices, config.layer_ranges)]


def _build_collection_period(config: OnlineConfig, training_scenario: TradingScenario, cycle: int) -> _CollectionPeriod:
    """Return the data that `cycle` collects on: a new simulated path, or the next part of the training period."""
    bar_count = config.collect * config.decide_every
    episode_count = config.collect // _EPISODE_STEPS
    if config.is_simulated:
        simulator_seed = 2 * MIN_TRAINING_SEED + config.seed * config.cycles + cycle
        market_spec = f"{config.market},seed={simulator_seed},bars={bar_count}"
        market = MarketSource.from_config(config, market=market_spec).load_market()
        scenario = TradingScenario(
            market, BacktestConfig.from_config(config, episodes=episode_count), RiskLimitsConfig.from_config(config)
        )
        return _CollectionPeriod(market_spec, scenario)
    max_offset = max(training_scenario.end_bar - training_scenario.first_bar - bar_count, 0)
    start_index = training_scenario.first_bar + max_offset * cycle // config.cycles
    start = get_bar_open_time(training_scenario.market, start_index)
    end = get_bar_open_time(training_scenario.market, min(start_index + bar_count, training_scenario.end_bar))
    return _CollectionPeriod(
        config.market, training_scenario.replace_config(start=start, end=end, episodes=episode_count)
    )


def _build_run_values(config: OnlineConfig, policy_path: str, period: _CollectionPeriod, seed: int) -> dict[str, Any]:
    """Return the config values of a run that samples from the policy on `period`."""
    inherited_keys = {*MarketSource.model_fields, *RiskLimitsConfig.model_fields, "max_new_tokens", "dtype"}
    backend_name = "vllm" if config.vllm and not config.vllm_server_url else "llm"
    return {
        **config.model_dump(include=inherited_keys),
        **get_serving_values(config),
        **period.scenario.config.explicit_values,
        "agent": f"{backend_name}:{policy_path}",
        "market": period.market_spec,
        "temperature": 1.0,
        "gate": "open",
        "seed": seed,
    }


def _train_reward_models(
    config: OnlineConfig, weights: dict[str, float], runs: list[str], cycle_directory: Path
) -> dict[str, str]:
    """Train each reward model with a nonzero weight on `runs`, from the policy's base model. Return their paths."""
    shared_values = config.model_dump(include={"dtype", "seed", "end", "four_bit"})
    shared_values["model"] = read_base_model_name(resolve_model_directory(config.model)) or config.model
    model_paths = {}
    if weights["prm"]:
        prm_config = PrmConfig.parse_values(
            shared_values
            | RewardHorizonConfig.from_config(config).explicit_values
            | config.prm_training
            | {"runs": runs}
        )
        model_paths["prm"] = str(train_prm(prm_config, cycle_directory / "prm"))
    if weights["orm"]:
        orm_config = OrmConfig.parse_values(shared_values | config.orm_training | {"runs": runs})
        model_paths["orm"] = str(train_orm(orm_config, cycle_directory / "orm"))
    return model_paths


def _sample_candidate_weights(
    best_weights: dict[str, float], config: OnlineConfig, cycle: int
) -> list[dict[str, float]]:
    """Return `best_weights`, followed by `config.candidates - 1` log-normal perturbations of it."""
    rng = np.random.default_rng([config.seed, cycle])

    def perturb_weight(name: str, weight: float) -> float:
        if config.search and name not in config.search:
            return weight
        return float(f"{weight * rng.lognormal(0, _LOG_WEIGHT_STD):.3g}")

    candidates = [best_weights]
    for _ in range(config.candidates - 1):
        candidates.append({name: perturb_weight(name, weight) for name, weight in best_weights.items()})
    return candidates


def _convert_weights_to_fields(weights: dict[str, float]) -> dict[str, Any]:
    """Return the RL config values for `weights`. The name of a user's reward term contains a colon."""
    user_weights = {name: weight for name, weight in weights.items() if ":" in name}
    built_in_weights = {f"{name}_weight": weight for name, weight in weights.items() if name not in user_weights}
    return built_in_weights | {"reward_terms": user_weights}
