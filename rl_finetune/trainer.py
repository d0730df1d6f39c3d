"""GRPO and PPO on trading episodes. `PlaygroundTrainer.run_round` is one round, from rollouts to losses.

The transformers Trainer supplies the optimizer, ranks, sharding and checkpoints.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from peft.helpers import disable_input_dtype_casting
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import Trainer, TrainingArguments

from rl_finetune.advantages import compute_token_advantages
from rl_finetune.config import RlConfig
from rl_finetune.log_probs import CompletionBatch, TokenScores
from rl_finetune.metrics import compute_round_metrics, diagnose_collapse
from rl_finetune.rollouts import RolloutCollector, RolloutGroup
from rl_finetune.validation import SELECTED_KEY, CheckpointValidator
from rl_finetune.value_head import ValueHead
from tradeground_base.array_types import Float64Array
from tradeground_llm.architecture import get_text_config
from tradeground_llm.finetuning import build_base_training_arguments
from tradeground_llm.loading import Model
from tradeground_llm.packing import copy_to_device, enable_packing
from tradeground_llm.sharding import gather_trainable_weights, load_trainable_weights
from tradeground_llm.token_scoring import TokenScorer

_VALUE_HEAD_FILE = "value_head.safetensors"
_AVERAGED_WEIGHTS_FILE = "average.safetensors"
_RECENT_SAMPLES_FILE = "recent_samples.json"
_EMA_UPDATE_RATE = 0.15
# With kl=0 the KL is only logged, and computing it costs a forward pass of the reference policy.
_KL_LOGGING_ROUNDS = 5
_WARMUP_STEPS = 2


def build_training_arguments(config: RlConfig, output_directory: Path) -> TrainingArguments:
    """The Trainer counts optimizer steps, of which a round has `iterations`. Its rows are only placeholders."""
    return build_base_training_arguments(
        TrainingArguments,
        config,
        output_directory,
        max_steps=config.steps * config.iterations,
        logging_steps=config.iterations,
        save_steps=config.save_every * config.iterations,
        eval_steps=config.validate_every * config.iterations,
        eval_strategy="steps",
        eval_on_start=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=config.accumulation,
        ignore_data_skip=True,
        # One invalid completion has about 20 times a valid round's gradient, which would inflate Adam's moments.
        max_grad_norm=0.3,
        # The reward often rises late and abruptly, when a decaying learning rate would be near zero.
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=_WARMUP_STEPS,
    )


@dataclass(frozen=True)
class _MicroBatchTargets:
    """What the loss needs from the old policy, on the device. `AdvantageBatch` gives the shapes."""

    old_log_probs: Tensor
    advantages: Tensor
    sample_weights: Tensor
    sample_count: int
    value_targets: Tensor
    decision_weights: Tensor


class PlaygroundTrainer(Trainer):
    def __init__(
        self,
        model: Model,
        arguments: TrainingArguments,
        config: RlConfig,
        rollouts: RolloutCollector,
        validator: CheckpointValidator,
    ) -> None:
        self.rl_config = config
        self.rollouts = rollouts
        self.validator = validator
        self.diagnosis: str | None = None
        self._is_packed = enable_packing(model)
        self._scorer = TokenScorer(model, self._is_packed)
        _disable_dropout(model)
        rollouts.backend.sync_weights(model)
        initial_weights = gather_trainable_weights(model)
        self._reference_weights = {name: weight.to(arguments.device) for name, weight in initial_weights.items()}
        # An exponential moving average, which is less noisy than the latest weights.
        self._averaged_weights = {name: weight.clone() for name, weight in self._reference_weights.items()}
        self._value_head = ValueHead(get_text_config(model).hidden_size, arguments.device)
        self._round_losses: Iterator[Tensor] = iter(())
        self._round_metrics: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._is_just_resumed = False
        self._start_time = 0.0

        row_count = arguments.max_steps * config.accumulation * arguments.world_size
        placeholder_rows: Any = [{"placeholder": 0}] * row_count
        super().__init__(
            model,
            arguments,
            data_collator=lambda rows: rows[0],
            train_dataset=placeholder_rows,
            eval_dataset=placeholder_rows,
            processing_class=rollouts.backend.tokenizer,
        )

    def run_round(self, round_index: int, model: Model) -> Iterator[Tensor]:
        """Yield the loss of each of the round's `iterations` x `accumulation` micro-batches.

        `model` is `self.model` wrapped for distributed training. After each yield the Trainer runs the backward pass,
        and after each iteration the optimizer step.
        """
        config = self.rl_config
        is_ppo = config.algorithm == "ppo"

        # Collect rollouts and rewards with the current weights.
        self.rollouts.backend.sync_weights(self.model)
        groups = self.rollouts.collect_groups(round_index, self.args.process_index)
        self._record_metrics(compute_round_metrics(groups, config))
        micro_batch_groups = [groups[offset :: config.accumulation] for offset in range(config.accumulation)]
        batches = [self._build_batch(batch_groups) for batch_groups in micro_batch_groups]

        reference_log_probs = []
        if config.kl > 0 or (round_index + 1) % _KL_LOGGING_ROUNDS == 0:
            with torch.no_grad(), _swap_trainable_weights(self.model, self._reference_weights):
                reference_log_probs = [self._score_batch(self.model, batch).log_probs for batch in batches]

        all_targets = []
        for iteration in range(config.iterations):
            for index, batch in enumerate(batches):
                scores = self._score_batch(model, batch)
                # The first iteration still has the sampling weights, so its forward pass gives the old policy.
                if iteration == 0:
                    all_targets.append(self._compute_targets(micro_batch_groups[index], batch, scores))
                targets = all_targets[index]

                loss = self._compute_clipped_loss(batch, scores, targets)
                if reference_log_probs:
                    kl = _estimate_kl((reference_log_probs[index] - scores.log_probs) * batch.mask, targets)
                    if config.kl:
                        loss = loss + config.kl * kl
                    self._record_metrics({"kl": kl})
                if is_ppo and scores.hidden_states is not None:
                    value_loss = self._value_head.accumulate_gradient(
                        scores.hidden_states, targets.value_targets, targets.decision_weights
                    )
                    self._record_metrics({"value_loss": value_loss})
                    if index + 1 == len(batches):
                        self._value_head.apply_gradients(config.value_coefficient, self.accelerator)
                yield loss

    def _build_batch(self, groups: list[RolloutGroup]) -> CompletionBatch:
        prompt_groups = [
            (decision.prompt, [completion for sample in decision.samples for completion in sample.completions])
            for group in groups
            for decision in group.decisions
        ]
        return CompletionBatch(prompt_groups, self.args.device, self._is_packed)

    def _score_batch(self, model: Model, batch: CompletionBatch) -> TokenScores:
        config = self.rl_config
        # PEFT would copy each input to float32, only for autocast to copy it back.
        with disable_input_dtype_casting(self.model, active=self.args.bf16 and not config.activation_checkpointing):
            return batch.compute_log_probs(model, self._scorer, with_hidden_states=config.algorithm == "ppo")

    def _compute_targets(
        self, groups: list[RolloutGroup], batch: CompletionBatch, scores: TokenScores
    ) -> _MicroBatchTargets:
        """Compute the advantages on the host. This is the only copy from the device in a micro-batch."""
        old_log_probs = scores.log_probs.detach()
        completion_log_probs = (old_log_probs * batch.mask).sum(dim=1)
        if scores.hidden_states is None:
            values = completion_log_probs.new_zeros(len(batch.prompt_groups))
        else:
            values = self._value_head.compute_values(scores.hidden_states)
        host_array = torch.cat([completion_log_probs, values]).cpu().double().numpy()
        host_log_probs, host_values = np.split(host_array, [len(completion_log_probs)])
        result = compute_token_advantages(groups, host_log_probs, host_values, batch.mask.shape[1], self.rl_config)
        self._record_metrics({"action_entropy": result.action_entropy})

        def to_tensor(array: Float64Array) -> Tensor:
            return copy_to_device(array.astype(np.float32), self.args.device)

        return _MicroBatchTargets(
            old_log_probs=old_log_probs,
            advantages=to_tensor(result.advantages),
            sample_weights=to_tensor(result.sample_weights),
            sample_count=int(np.count_nonzero(result.sample_weights)),
            value_targets=to_tensor(result.value_targets),
            decision_weights=to_tensor(result.decision_weights),
        )

    def _compute_clipped_loss(self, batch: CompletionBatch, scores: TokenScores, targets: _MicroBatchTargets) -> Tensor:
        """Return the clipped policy loss, summed over tokens and averaged over the sampled completions."""
        clip = self.rl_config.clip
        ratios = ((scores.log_probs - targets.old_log_probs) * batch.mask).exp()  # (completions, tokens)
        unclipped = ratios * targets.advantages
        clipped = ratios.clamp(1 - clip, 1 + clip) * targets.advantages
        sample_mask = batch.mask * (targets.sample_weights > 0)[:, None]
        self._record_metrics(
            {
                "entropy": (scores.entropies * sample_mask).sum() / sample_mask.sum(),
                "clip_ratio/region_mean": ((clipped < unclipped) * sample_mask).sum() / sample_mask.sum(),
            }
        )
        return -torch.minimum(unclipped, clipped).sum() / targets.sample_count

    def _record_metrics(self, metrics: Mapping[str, float | Tensor]) -> None:
        """Add `metrics` to the round's log entry, without waiting for the device."""
        for key, value in metrics.items():
            self._round_metrics[key].append(torch.as_tensor(value, dtype=torch.float32).detach())

    def _pop_metrics(self) -> dict[str, float]:
        """Return the means of the recorded metrics over micro-batches and ranks, so that all ranks log the same."""
        means = [torch.stack(values).nanmean().to(self.args.device) for values in self._round_metrics.values()]
        rank_means = self.accelerator.gather(torch.stack(means)[None]).nanmean(dim=0).tolist()
        metrics = {key: mean for key, mean in zip(self._round_metrics, rank_means, strict=True) if not np.isnan(mean)}
        self._round_metrics.clear()
        return metrics

    def train(self, resume_from_checkpoint: Any = None, **options: Any) -> Any:
        if resume_from_checkpoint:
            directory = Path(resume_from_checkpoint)
            for name, weight in load_file(directory / _AVERAGED_WEIGHTS_FILE).items():
                self._averaged_weights[name].copy_(weight)
            self._value_head.weight.copy_(load_file(directory / _VALUE_HEAD_FILE)["weight"])
            self.rollouts.recent_samples.extend(json.loads((directory / _RECENT_SAMPLES_FILE).read_bytes()))
            self._is_just_resumed = True
        self._start_time = time.monotonic()
        return super().train(resume_from_checkpoint, **options)

    def compute_loss(self, model: Model, *_: Any, **__: Any) -> Tensor:
        self._is_just_resumed = False
        loss = next(self._round_losses, None)
        if loss is None:
            self._round_losses = self.run_round(self.state.global_step // self.rl_config.iterations, model)
            loss = next(self._round_losses)
        return loss

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        if self._is_just_resumed:  # The loaded checkpoint was validated before it was saved.
            return {}
        with _swap_trainable_weights(self.model, self._averaged_weights):
            self.rollouts.backend.sync_weights(self.model)
        metrics, returns = self.validator.evaluate_policy()
        if self.args.process_index == 0:
            is_selected = self.validator.record_checkpoint(
                self._averaged_weights, self.state.global_step, returns, self.state.log_history, not self.diagnosis
            )
            metrics[SELECTED_KEY] = int(is_selected)
        self.log(metrics)
        self.control.should_evaluate = False
        return metrics

    def restore_selected_checkpoint(self) -> None:
        """Load the selected weights into the model and the rollout back end. All ranks must call this."""
        is_main_process = self.args.process_index == 0
        weights = self.validator.load_selected_weights(self.state.log_history) if is_main_process else {}
        load_trainable_weights(self.model, broadcast_object_list([weights])[0])
        self.rollouts.backend.sync_weights(self.model)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" not in logs:
            super().log(logs, start_time)
            return
        config = self.rl_config
        self._record_metrics({"minutes": (time.monotonic() - self._start_time) / 60})
        logs = logs | self._pop_metrics()
        super().log(logs, start_time)
        for name, weight in gather_trainable_weights(self.model).items():
            self._averaged_weights[name].lerp_(weight.float(), _EMA_UPDATE_RATE)
        rounds = [entry for entry in self.state.log_history if "loss" in entry]
        self.diagnosis = diagnose_collapse(rounds, config.patience)
        if self.diagnosis or (config.max_minutes and logs["minutes"] >= config.max_minutes):
            self.control.should_training_stop = True
            self.control.should_evaluate = True

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        """Save a checkpoint's model, and the state that the Trainer does not know of."""
        super().save_model(output_dir, *arguments, **options)
        if self.args.should_save:
            directory = Path(output_dir or str(self.args.output_dir))
            directory.mkdir(exist_ok=True)
            save_file(self._averaged_weights, directory / _AVERAGED_WEIGHTS_FILE)
            save_file({"weight": self._value_head.weight}, directory / _VALUE_HEAD_FILE)
            (directory / _RECENT_SAMPLES_FILE).write_text(json.dumps(list(self.rollouts.recent_samples)))


@contextmanager
def _swap_trainable_weights(model: Model, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Within the block `model` has `weights`."""
    current_weights = gather_trainable_weights(model)
    load_trainable_weights(model, weights)
    try:
        yield
    finally:
        load_trainable_weights(model, current_weights)


def _disable_dropout(model: Model) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def _estimate_kl(log_ratios: Tensor, targets: _MicroBatchTargets) -> Tensor:
    """Return the k3 estimate of KL(policy || reference) per sampled completion.

    `log_ratios` is log(reference / policy), shape (completions, tokens). A branch's ratio could overflow.
    """
    log_ratios = log_ratios * (targets.sample_weights > 0)[:, None]
    return (log_ratios.exp() - log_ratios - 1).sum(dim=1) @ targets.sample_weights / targets.sample_count
