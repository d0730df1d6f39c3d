"""Train the PRM, and evaluate it on held-out states."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from peft.helpers import disable_input_dtype_casting
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import Trainer, TrainingArguments

from playground.engine.actions import ActionSpace
from playground.engine.stepping import validate_env_device
from playground.protocol.model_fit import read_prompt_file
from playground.training_data import EPISODE_STEPS
from reward_models import prm, prm_evaluation, prm_forward
from reward_models.base import get_score_head_options
from reward_models.config import PRM, PrmConfig
from reward_models.market_head import MarketHead
from reward_models.outcomes import RewardHorizonConfig
from reward_models.prm_initialization import (
    build_classifier_config,
    copy_policy_adapter,
    count_head_outputs,
    is_trained_prm,
)
from reward_models.prm_labels import LabeledState, label_states
from reward_models.reward import CompositeReward, RewardWeightsConfig
from reward_models.training_data import RewardModelDataset, build_reward_model_dataset
from tradeground_base.array_types import Float64Array
from tradeground_base.artifacts import RUNS_DIRECTORY
from tradeground_base.errors import UserError
from tradeground_base.progress import track_progress
from tradeground_data.simulator.rationales import has_rationales
from tradeground_llm.backend import CompletionBackend, GenerationConfig
from tradeground_llm.endpoint_config import EndpointConfig
from tradeground_llm.finetuning import (
    apply_epochs,
    build_base_training_arguments,
    build_finetuning_manifest,
    load_trainable_model,
    open_finetuning_artifact,
    save_finetuned_model,
    unshard_trained_model,
    will_shard_weights,
)
from tradeground_llm.loading import Tokenizer, load_tokenizer
from tradeground_llm.model_files import resolve_model_directory
from tradeground_llm.model_spec import ModelSpec, describe_spec_formats
from tradeground_llm.trainer_log import open_trainer_log, run_trainer
from trajectories.model_card import finish_finetuning

_MIN_SOUND_LABEL = 0.6


class _PrmTrainer(Trainer):
    language_loss_coefficient: float
    embeddings: torch.Tensor

    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], *_: Any, **__: Any) -> torch.Tensor:
        embeddings = self.embeddings
        with disable_input_dtype_casting(self.model, active=self.args.bf16 and not self.args.activation_checkpointing):
            output = prm_forward.run_forward_pass(model, inputs, embeddings)
        is_labeled = ~inputs["step_labels"].isnan()  # (states, steps)
        loss = binary_cross_entropy_with_logits(output.step_logits[is_labeled], inputs["step_labels"][is_labeled])
        is_sound_step = inputs["is_sound_step"]  # (states, steps)
        if self.language_loss_coefficient and is_sound_step.any():
            is_target = prm_forward.mark_step_tokens(inputs, inputs["step_token_indices"] * is_sound_step[:, :, None])
            surprisals = prm_forward.compute_surprisals(output.token_states, inputs, is_target, embeddings)
            # Per step, like the classification loss: in a mean over tokens, the few informative ones would vanish.
            loss = loss + self.language_loss_coefficient * surprisals.sum() / is_sound_step.sum()
        return loss


def train_prm(config: PrmConfig, out: Path | None = None, root: Path = RUNS_DIRECTORY) -> Path:
    """Train a PRM, unless it is already trained, and return its directory."""
    validate_env_device(config.env_device)
    config = read_prompt_file(config)
    dataset = build_reward_model_dataset(config, 1, EPISODE_STEPS, config.horizon)
    actions = dataset.renderer.action_space
    reward = CompositeReward(RewardWeightsConfig.from_config(config), actions, _open_judge_backend(config))
    label_reward = reward.drop_rationality() if has_rationales(dataset.renderer.scenario.market) else reward
    hashes = {**dataset.hashes, "reward_code": label_reward.code_hash}
    output_count = count_head_outputs(config.model)
    details = {"actions": asdict(actions), "text_weight": reward.text_weight, "output_count": output_count}
    manifest = build_finetuning_manifest(PRM, config, hashes, dataset.trained_on, None, **details)
    labels = [PRM, dataset.trained_on[0].market]
    build_arguments = partial(build_base_training_arguments, TrainingArguments, config)
    with open_finetuning_artifact(manifest, labels, out, root, build_arguments) as (artifact, arguments):
        if not artifact.is_finished:
            _run_training(config, dataset, reward, output_count, arguments, artifact.directory)
    return artifact.directory


def _run_training(
    config: PrmConfig,
    dataset: RewardModelDataset,
    reward: CompositeReward,
    output_count: int,
    arguments: Any,
    output_directory: Path,
) -> None:
    horizon_config = RewardHorizonConfig.from_config(config)
    rng = np.random.default_rng(config.seed)
    states_per_slice = math.ceil(config.states / len(dataset.training))
    examples_per_slice = math.ceil(config.steps * config.batch_size * arguments.world_size / len(dataset.training))
    labeled_states: list[LabeledState] = []
    for subset in dataset.training:
        decisions = subset.sample_decisions(rng, states_per_slice)
        labeled_states += label_states(subset.trajectory, decisions, horizon_config, reward, rng, examples_per_slice)
    text_states = [state for state in labeled_states if state.step_labels]

    tokenizer = load_tokenizer(config.model)
    head_options = get_score_head_options(arguments.device, output_count)
    classifier_config = build_classifier_config(config)
    model = load_trainable_model(classifier_config, arguments, prm.PEFT_TASK, **head_options)
    if classifier_config.model != config.model:
        copy_policy_adapter(model, config.model)
    longest_state = max(text_states, key=lambda state: len(state.observations) + max(map(len, state.completions)))
    longest_row = prm_forward.encode_state(
        tokenizer, reward.actions, longest_state.observations, longest_state.completions
    )
    prm_forward.check_context_length(model, [longest_row])
    run_model = partial(prm.evaluate_states, model, tokenizer, reward.actions)

    thinking_pairs, action_pairs = _build_held_out_pairs(config, dataset)
    with (
        disable_input_dtype_casting(model, active=arguments.bf16),
        torch.autocast(arguments.device.type, torch.bfloat16, enabled=arguments.bf16),
    ):
        untrained_accuracy = prm_evaluation.evaluate_thinking_pairs(run_model, thinking_pairs)["accuracy"]

    collate_states = partial(_collate_labeled_states, tokenizer, reward.actions)
    apply_epochs(arguments, config, len(text_states))
    trainer = _PrmTrainer(model, arguments, collate_states, text_states, processing_class=tokenizer)
    trainer.language_loss_coefficient = config.language_loss_coefficient if output_count > 1 else 0.0
    trainer.embeddings = model.get_input_embeddings().weight
    if will_shard_weights(arguments):  # a sharded weight is unavailable outside its module's forward pass
        trainer.embeddings = trainer.embeddings.detach().to(arguments.device, copy=True)
    with open_trainer_log(trainer, config, "Training the PRM") as log:
        losses = run_trainer(trainer)
        model = unshard_trained_model(trainer, classifier_config, prm.PEFT_TASK, **head_options)
        if arguments.process_index != 0:
            return

        run_model = partial(prm.evaluate_states, model, tokenizer, reward.actions)
        with disable_input_dtype_casting(model, active=arguments.bf16):
            market_head = _fit_market_head(run_model, labeled_states, resolve_model_directory(config.model))

            def score_states(states: Sequence[prm.PrmInput]) -> list[Float64Array]:
                return [output.compute_scores(market_head, reward.text_weight) for output in run_model(states)]

            metrics = prm_evaluation.evaluate_action_pairs(score_states, action_pairs, labeled_states)
            metrics["sound_thinking"] = prm_evaluation.evaluate_thinking_pairs(run_model, thinking_pairs)
            metrics["sound_thinking"]["untrained_accuracy"] = untrained_accuracy
        log.log_metrics(trainer.state.global_step, {"validation_score": metrics["sound_thinking"]["accuracy"]})
    terms = pd.DataFrame([terms for state in text_states for terms in state.reward_terms])
    term_statistics = terms.agg(["mean", "std"]).fillna(0).to_dict()
    market_head.save_weights(output_directory)
    save_finetuned_model(trainer, config, output_directory)
    result = {"states": len(labeled_states), **metrics, "reward_terms": term_statistics, "losses": losses}
    finish_finetuning(output_directory, result)


def _collate_labeled_states(
    tokenizer: Tokenizer, actions: ActionSpace, states: Sequence[LabeledState]
) -> dict[str, torch.Tensor]:
    """Add `step_labels` and `is_sound_step`, both (states, steps). A step that completions share is labeled once."""
    rows = [
        prm_forward.encode_state(
            tokenizer, actions, state.observations, state.completions, list(map(len, state.step_labels))
        )
        for state in states
    ]
    batch = prm_forward.collate_states(rows)
    step_labels = torch.full(batch["step_token_indices"].shape[:2], torch.nan)
    is_sound_step = torch.zeros(step_labels.shape, dtype=torch.bool)
    for row_index, (row, state) in enumerate(zip(rows, states, strict=True)):
        labels = np.concatenate(state.step_labels)
        is_sound = np.concatenate([np.full(len(part), part.min() > _MIN_SOUND_LABEL) for part in state.step_labels])
        _, first_indices = np.unique([step[-1] for steps in row.steps for step in steps], return_index=True)
        step_labels[row_index, first_indices] = torch.from_numpy(labels[first_indices]).float()
        is_sound_step[row_index, : len(is_sound)] = torch.from_numpy(is_sound)
    return batch | {"step_labels": step_labels, "is_sound_step": is_sound_step}


def _fit_market_head(
    run_model: Callable[..., Iterator[prm.StateOutput]], states: Sequence[LabeledState], initial_model: Path
) -> MarketHead:
    head_inputs = []
    with track_progress("Fitting the market head", len(states)) as advance:
        inputs = [(state.observations, state.completions) for state in states]
        for output in run_model(inputs, with_completions=False):
            head_inputs.append(output.market_input)
            advance(1)
    prior_head = MarketHead.from_directory(initial_model) if is_trained_prm(initial_model) else None
    return MarketHead.fit_weights(head_inputs, [state.market_advantages for state in states], prior_head)


def _build_held_out_pairs(
    config: PrmConfig, dataset: RewardModelDataset
) -> tuple[list[prm_evaluation.ThinkingPair], list[prm_evaluation.ActionPair]]:
    rng = np.random.default_rng(config.seed)
    states_per_slice = math.ceil(config.held_out / len(dataset.held_out))
    thinking_pairs: list[prm_evaluation.ThinkingPair] = []
    action_pairs: list[prm_evaluation.ActionPair] = []
    for subset in dataset.held_out:
        renderer = subset.trajectory.renderer
        states = subset.trajectory.restore_states(subset.sample_decisions(rng, states_per_slice))
        thinking_pairs += prm_evaluation.build_thinking_pairs(renderer, states, rng)
        action_pairs += prm_evaluation.build_action_pairs(renderer, states, RewardHorizonConfig.from_config(config))
    return thinking_pairs, action_pairs


def _open_judge_backend(config: PrmConfig) -> CompletionBackend | None:
    if config.judge is None:
        return None
    model = ModelSpec.parse_spec(config.judge)
    if model is None:
        raise UserError(f"judge must be {describe_spec_formats()} (got {config.judge!r}).")
    return model.open_backend(GenerationConfig(), EndpointConfig(base_url=config.judge_url))
