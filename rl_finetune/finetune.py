"""Fine-tune an LLM by GRPO or PPO on its own trading episodes."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from playground.agents.memory import MemoryBank, MemoryConfig
from playground.config import get_training_overrides
from playground.engine.stepping import validate_env_device
from playground.envs.text import TextEnv
from playground.finetuning_config import MarketFineTuningConfig
from playground.protocol.config import PromptConfig
from playground.protocol.model_fit import fit_to_local_model, hash_renderer_file, read_prompt_file
from playground.splits import TrainValidationSplit
from playground.trade_gate import fit_sequential_gate
from reward_models.orm import OutcomeRewardModel
from reward_models.prm import ProcessRewardModel
from reward_models.reward import CompositeReward
from reward_models.training_data import Trajectory
from rl_finetune.config import RL, RlConfig
from rl_finetune.curves import build_learning_curve, write_curves
from rl_finetune.reporting import open_round_log, raise_if_unusable
from rl_finetune.rollouts import RolloutCollector
from rl_finetune.trainer import PlaygroundTrainer, build_training_arguments
from rl_finetune.validation import RETURN_KEY, CheckpointValidator, find_selected_entry
from sft import finetune as sft
from sft.config import SftConfig
from tradeground_base.artifacts import (
    RUNS_DIRECTORY,
    ArtifactManifest,
    is_artifact,
    read_finished_manifest,
)
from tradeground_base.errors import UserError
from tradeground_base.files import hash_files
from tradeground_base.progress import log_info
from tradeground_base.provenance import merge_data_ranges
from tradeground_llm.backend import GenerationConfig
from tradeground_llm.finetuning import (
    CHECKPOINTS_DIRECTORY,
    build_finetuning_manifest,
    load_trainable_model,
    open_finetuning_artifact,
    save_finetuned_model,
    unshard_trained_model,
    upcast_trainable_weights,
)
from tradeground_llm.in_process_backend import InProcessBackend
from tradeground_llm.model_files import compute_model_hash, read_base_model_name, resolve_model_directory
from tradeground_llm.trainer_log import run_trainer
from tradeground_llm.transformers_backend import TransformersBackend
from tradeground_llm.vllm_backend import VllmBackend
from trajectories.leakage import raise_if_test_run
from trajectories.model_card import finish_finetuning
from trajectories.runs import STEPS_FILE, Run, require_finished_runs

_FORMAT_WARMUP_DIRECTORY = "format"
_FORMAT_WARMUP_BATCH_SIZE = 4
_UNSHARED_WARMUP_KEYS = ("learning_rate", "lr_scheduler_type", "warmup_steps", "max_grad_norm", "weight_decay", "focus")


def train_rl(config: RlConfig, out: Path | None = None, root: Path = RUNS_DIRECTORY) -> Path:
    """Train an adapter, unless it is already trained, and return its directory."""
    validate_env_device(config.env_device)
    config = inherit_parent_config(config)
    if config.curriculum and not config.windows:
        raise UserError(
            "curriculum needs several windows, here or in the starting model (got none). Give --windows 1h,1d,1w."
        )
    split = config.build_split()
    memory_runs = require_finished_runs(map(Path, config.memory_runs)) if config.memory_runs else []
    manifest = _build_manifest(config, split, memory_runs)
    labels = [config.algorithm, split.training.market.name]
    build_arguments = partial(build_training_arguments, config)
    with open_finetuning_artifact(manifest, labels, out, root, build_arguments) as (artifact, arguments):
        if not artifact.is_finished:
            warm_config = run_format_warmup(config, artifact.directory)
            memory_bank = _build_memory_bank(config, memory_runs)
            # The trainer must outlive the block's last barrier, because freeing vLLM destroys the process group.
            trainer = build_trainer(warm_config, split, memory_bank, arguments, artifact.directory)
            _run_training(trainer, memory_bank, artifact.directory)
    raise_if_unusable(artifact.directory)
    return artifact.directory


def inherit_parent_config[RlConfigT: RlConfig](config: RlConfigT) -> RlConfigT:
    """Inherit the prompt style, risk limits and time scale of a fine-tuned `config.model`, unless they are given."""
    parent = resolve_model_directory(config.model)
    inherited = get_training_overrides(read_finished_manifest(parent)) if is_artifact(parent) else {}
    if config.is_simulated:
        inherited.pop("interval", None)
    return config.parse_values(inherited | read_prompt_file(config).explicit_values)


def build_trainer(
    config: RlConfig,
    split: TrainValidationSplit,
    memory_bank: MemoryBank,
    arguments: TrainingArguments,
    output_directory: Path,
) -> PlaygroundTrainer:
    backend = _open_rollout_backend(config, output_directory)
    rollouts = RolloutCollector(
        TextEnv(split.training, fit_to_local_model(config, config.model, config.max_new_tokens), config.env_device),
        backend,
        memory_bank,
        config,
    )
    validator = CheckpointValidator(
        split.validation, backend, memory_bank, config, output_directory / CHECKPOINTS_DIRECTORY
    )
    model = load_trainable_model(config, arguments)
    upcast_trainable_weights(model)
    return PlaygroundTrainer(model, arguments, config, rollouts, validator)


def _open_rollout_backend(config: RlConfig, output_directory: Path) -> InProcessBackend:
    # On-policy sampling: temperature 1, with no truncation of the distribution.
    generation = GenerationConfig(temperature=1.0, max_new_tokens=config.max_new_tokens, dtype=config.dtype)
    if config.vllm_server_url:
        from tradeground_llm.vllm_server import VllmServerBackend  # importing the openai client takes a second

        adapter_root = output_directory / CHECKPOINTS_DIRECTORY
        return VllmServerBackend(config.model, generation, config.vllm_server_url, adapter_root)
    if config.vllm:
        return VllmBackend(config.model, generation, config.vllm_gpu_memory_utilization)
    return TransformersBackend(config.model, generation)


def _build_manifest(config: RlConfig, split: TrainValidationSplit, memory_runs: list[Run]) -> ArtifactManifest:
    hashes = compute_input_hashes(config, split) | {
        "memory_runs": hash_files(run.folder / STEPS_FILE for run in memory_runs)
    }
    data_ranges = merge_data_ranges(
        (split.training.data_range, split.validation.data_range),
        *((run.span, *run.manifest.trained_on) for run in memory_runs),
    )
    for model_class, directory in ((ProcessRewardModel, config.prm), (OutcomeRewardModel, config.orm)):
        if directory:
            data_ranges = merge_data_ranges(data_ranges, model_class(directory).manifest.trained_on)
            hashes[model_class.kind] = compute_model_hash(directory)
    return build_finetuning_manifest(RL, config, hashes, data_ranges, style=get_serving_values(config))


def compute_input_hashes(config: RlConfig, split: TrainValidationSplit) -> dict[str, str]:
    scenario = split.training
    return {
        "market": scenario.market.content_hash,
        "reward_terms": CompositeReward(config, scenario.action_space).code_hash,
        **hash_renderer_file(config),
    }


def get_serving_values(config: RlConfig) -> dict[str, Any]:
    """Return the prompt and memory config values with which the adapter will be served."""
    return config.model_dump(mode="json", include={*PromptConfig.model_fields, *MemoryConfig.model_fields})


def _build_memory_bank(config: RlConfig, runs: list[Run]) -> MemoryBank:
    memory_bank = MemoryBank.load_from_model(config.model) if config.memory else MemoryBank()
    for run in runs:
        raise_if_test_run(run, config.end)
        if not run.is_llm:
            raise UserError(f"memory_runs takes runs of an LLM, and {run.folder} is not one.")
        env = TextEnv(Trajectory.from_run(run).renderer.scenario)
        completions = run.steps(["reply"])["reply"].tolist()
        memory_bank = memory_bank.add_rollout(env, completions, MemoryConfig.from_config(config))
    return memory_bank


def run_format_warmup[RlConfigT: RlConfig](config: RlConfigT, output_directory: Path) -> RlConfigT:
    """Run SFT on random actions if `config.model` was never fine-tuned, and return a config with the resulting model.

    Random actions teach only the completion format, so the policy keeps a high action entropy.
    """
    model = resolve_model_directory(config.model)
    if not config.format_steps or is_artifact(model) or read_base_model_name(model):
        return config
    shared_values = {
        key: value
        for key, value in MarketFineTuningConfig.from_config(config).explicit_values.items()
        if key not in _UNSHARED_WARMUP_KEYS
    }
    warmup_values = {"teacher": "random", "steps": config.format_steps, "batch_size": _FORMAT_WARMUP_BATCH_SIZE}
    sft_config = SftConfig.parse_values(shared_values | warmup_values)
    return config.from_config(config, model=str(sft.train_sft(sft_config, output_directory / _FORMAT_WARMUP_DIRECTORY)))


def _run_training(trainer: PlaygroundTrainer, memory_bank: MemoryBank, output_directory: Path) -> None:
    config = trainer.rl_config
    arguments = trainer.args
    method_name = "rejection sampling" if config.algorithm == "rejection" else config.algorithm.upper()
    if arguments.process_index == 0:
        log_info(f"Training {config.model} by {method_name} ({arguments.device}, {trainer.model.dtype}).")
    with open_round_log(trainer, method_name):
        run_trainer(trainer)
    trainer.restore_selected_checkpoint()
    unshard_trained_model(trainer, config)
    if arguments.process_index != 0:
        return

    result = _build_result(config, trainer.state.log_history, trainer.diagnosis, arguments.world_size)
    result |= fit_sequential_gate(trainer.validator.backtest_blocks(), config)
    write_curves(output_directory / "curves.html", {output_directory.resolve().name: result["curve"]})
    if memory_bank.entries:
        memory_bank.save_to_directory(output_directory)
    save_finetuned_model(trainer, config, output_directory)
    finish_finetuning(output_directory, result)
    if trainer.diagnosis:
        log_info(f"Stopped early. {trainer.diagnosis} The adapter is that of round {result['kept_round']}.")


def _build_result(
    config: RlConfig, history: list[dict[str, Any]], diagnosis: str | None, world_size: int
) -> dict[str, Any]:
    curve = build_learning_curve(history, config.iterations, world_size)
    selected = find_selected_entry(history)
    return {
        "rounds": curve[-1]["round"],
        "generated_tokens": curve[-1]["generated_tokens"],
        "kept_round": selected["step"] // config.iterations,
        "validation_return": selected[RETURN_KEY],
        "validation_edge_share": selected.get("eval_edge_share"),
        "diagnosis": diagnosis,
        "curve": curve,
    }
