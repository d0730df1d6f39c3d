"""Batched decoding behind the `BatchDecoder` interface.

`PackedDecoder` caches the shared prefix, refills a cache row as soon as its sequence ends, and decodes speculatively,
verifying the tokens of an `NgramDrafter` in one forward pass. Its loop is the same on every device, and synchronizes
with the device once per pass. `PaddedDecoder` calls `generate`. It is the reference in tests and the fallback at run
time. Both select tokens through one `SequenceState` per prompt.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tradeground_base.progress import log_info
from tradeground_llm.architecture import get_rope_switch_length, get_text_config
from tradeground_llm.drafting import NgramDrafter
from tradeground_llm.flash_runner import FlashRunner
from tradeground_llm.forward_runner import ForwardRunner, RowInput, get_device_profile
from tradeground_llm.fused_layers import fuse_layers
from tradeground_llm.kv_cache import AttentionSpecs, count_bytes_per_token, measure_free_memory, record_attention_specs
from tradeground_llm.packing import enable_packing, find_logit_mismatch
from tradeground_llm.prepacking import prepack_model_if_supported
from tradeground_llm.sampling import SequenceState, select_tokens
from tradeground_llm.simd_layers import can_use_simd_kernels
from tradeground_llm.simd_runner import SimdRunner

_MAX_PASS_COST_PER_SEQUENCE = 16
_CACHE_MEMORY_FRACTION = 1 / 3
# Cache capacities are rounded up, because a new cache also needs new CUDA graphs.
_CACHE_LENGTH_MULTIPLE = 128
_PADDED_BATCH_SIZE = 64


class BatchDecoder(Protocol):
    def decode_batch(
        self, prompts: Sequence[list[int]], prefix_length: int, states: Sequence[SequenceState], drafter: NgramDrafter
    ) -> None:
        """Generate a completion into each of `states`. All `prompts` share a proper prefix of `prefix_length`."""

    def clear_prefix_cache(self) -> None:
        """Discard cached keys and values. This is required after the model's weights change."""


def create_decoder(model: Any, batch_size: int | None = None) -> BatchDecoder:
    """Return the fastest decoder that reproduces the logits of `model` on a probe.

    `batch_size` limits the number of concurrent sequences. If it is None, free memory determines the limit.
    """
    if not enable_packing(model):
        return PaddedDecoder(model, batch_size or _PADDED_BATCH_SIZE)
    prepack_model_if_supported(model)
    fuse_layers(model)
    return PackedDecoder(model, batch_size, _select_runner_class(model))


def _select_runner_class(model: Any) -> type[ForwardRunner]:
    if model.device.type == "cuda" and model.dtype != torch.float32 and check_flash_runner(model):
        return FlashRunner
    if can_use_simd_kernels(model) and SimdRunner.supports_attention(model, record_attention_specs(model)):
        return SimdRunner
    return ForwardRunner


@torch.inference_mode()
def check_flash_runner(model: Any) -> bool:
    """Return whether `FlashRunner` computes the same logits as `ForwardRunner`, also when it replays a graph."""
    specs = record_attention_specs(model)
    tokens = torch.randint(get_text_config(model).vocab_size // 2, (16,), generator=torch.Generator().manual_seed(0))
    prefix, first_row, second_row, continuation = (chunk.tolist() for chunk in tokens.split(4))

    def compute_probe_logits(runner_class: type[ForwardRunner]) -> Tensor:
        runner = runner_class(model, specs, row_count=3, length=12, prefix_length=4)
        runner.load_prefix(prefix)
        runner.compute_logits([RowInput(0, 4, first_row, 1), RowInput(2, 4, second_row, 1)])
        return runner.compute_logits([RowInput(0, 8, continuation, 4), RowInput(2, 7, continuation[:3], 3)])

    expected_logits = compute_probe_logits(ForwardRunner)
    try:
        logits = compute_probe_logits(FlashRunner)
        is_finite = logits.isfinite().all()
        mismatch = find_logit_mismatch(logits, expected_logits, model.dtype) if is_finite else "non-finite logits"
    except (RuntimeError, TypeError) as error:  # such as a head size or a GPU that FlashAttention does not support
        mismatch = str(error).splitlines()[0]
    if mismatch:
        log_info(f"FlashAttention does not reproduce this model ({mismatch}). Using masked attention.")
    return not mismatch


@dataclass
class _ActiveSequence:
    """A sequence that occupies a cache row."""

    row: int
    prompt: list[int]
    state: SequenceState
    cached_length: int
    """The number of leading tokens, of the prompt and then the completion, whose keys and values are cached."""
    prompt_source: "_ActiveSequence | None" = None
    """A sequence with the same prompt. This sequence waits for its prefill, and then copies its row."""

    @property
    def is_prefilled(self) -> bool:
        return self.cached_length >= len(self.prompt) - 1

    def get_uncached_tokens(self) -> list[int]:
        return self.prompt[self.cached_length :] + self.state.tokens[max(self.cached_length - len(self.prompt), 0) :]


class PackedDecoder:
    """The output for a batch is bitwise independent of previous batches, so resuming a run does not change it."""

    def __init__(
        self, model: Any, batch_size: int | None = None, runner_class: type[ForwardRunner] = ForwardRunner
    ) -> None:
        self.model = model
        self.batch_size = batch_size
        self.runner_class = runner_class
        self.runner: ForwardRunner | None = None
        self._specs: AttentionSpecs = record_attention_specs(model)
        self._profile = get_device_profile(model)
        self._capacity = (0, 0, 0)  # the rows, row length and prefix length for which `runner` was requested
        self._cached_prefix: list[int] | None = None
        self._weight_addresses = self._list_weight_addresses()

    @torch.inference_mode()
    def decode_batch(
        self, prompts: Sequence[list[int]], prefix_length: int, states: Sequence[SequenceState], drafter: NgramDrafter
    ) -> None:
        max_length = max(map(len, prompts)) + states[0].max_tokens
        runner = self._prepare_runner(prompts[0][:prefix_length], len(prompts), max_length)
        free_rows = list(reversed(range(runner.row_cache.row_count)))
        waiting = deque(zip(prompts, states, strict=True))
        active: list[_ActiveSequence] = []
        sequences_by_prompt: dict[tuple[int, ...], _ActiveSequence] = {}
        while waiting or active:
            while waiting and free_rows:
                prompt, state = waiting.popleft()
                sequence = _ActiveSequence(free_rows.pop(), prompt, state, prefix_length)
                source = sequences_by_prompt.get(tuple(prompt))
                if source and not source.state.is_done:
                    sequence.prompt_source = source
                else:
                    sequences_by_prompt[tuple(prompt)] = sequence
                active.append(sequence)
            _copy_prefilled_prompts(runner, active)
            self._run_speculative_step(runner, [sequence for sequence in active if not sequence.prompt_source], drafter)
            _copy_prefilled_prompts(runner, active)  # before the row of a finished source is reused
            free_rows += [sequence.row for sequence in active if sequence.state.is_done]
            free_rows.sort(reverse=True)
            active = [sequence for sequence in active if not sequence.state.is_done]

    def clear_prefix_cache(self) -> None:
        self._cached_prefix = None
        # A CUDA graph sees in-place updates of the weights, but not weights that have moved.
        weight_addresses = self._list_weight_addresses()
        if weight_addresses != self._weight_addresses:
            self._weight_addresses = weight_addresses
            self.runner = None

    def _list_weight_addresses(self) -> list[int]:
        return [weight.data_ptr() for weight in self.model.parameters()]

    def _prepare_runner(self, prefix: list[int], prompt_count: int, max_length: int) -> ForwardRunner:
        """Return a runner that has cached `prefix` and has capacity for sequences of `max_length` tokens."""
        shares_prefix = self.runner_class.can_share_prefix(self.model, self._specs)
        row_count = min(1 << (prompt_count - 1).bit_length(), self.batch_size or self._profile.max_rows)
        lengths = (max_length - len(prefix) * shares_prefix, len(prefix))
        required_capacity = (row_count, *(length + -length % _CACHE_LENGTH_MULTIPLE for length in lengths))
        row_count, row_length, prefix_length = map(max, required_capacity, self._capacity)
        if self.runner is None or (row_count, row_length, prefix_length) != self._capacity:
            self.runner = None  # frees the old cache before memory is measured
            self._cached_prefix = None
            self._capacity = (row_count, row_length, prefix_length)
            if self.batch_size is None:
                row_count = min(row_count, self._count_rows_in_memory(row_length))
            self.runner = self.runner_class(self.model, self._specs, row_count, row_length, prefix_length)
        if prefix != self._cached_prefix:
            self.runner.load_prefix(prefix)
            self._cached_prefix = prefix
        return self.runner

    def _count_rows_in_memory(self, row_length: int) -> int:
        """Return a power of two, so that small changes of the free memory rarely change the batches."""
        cache_bytes = measure_free_memory(self.model.device) * _CACHE_MEMORY_FRACTION
        row_count = int(cache_bytes / (count_bytes_per_token(self._specs) * row_length))
        return 1 << (max(row_count, 1).bit_length() - 1)

    def _run_speculative_step(
        self, runner: ForwardRunner, sequences: Sequence[_ActiveSequence], drafter: NgramDrafter
    ) -> None:
        """Run one forward pass on uncached and draft tokens, and append tokens up to each row's first rejection."""
        scheduled = self._schedule_inputs(sequences, drafter, runner.max_logit_rows)
        logits = runner.compute_logits([row_input for _, row_input in scheduled])
        for sequence, row_input in scheduled:
            sequence.cached_length += len(row_input.tokens)
        sampled = [(sequence, row_input) for sequence, row_input in scheduled if row_input.logit_count]
        if not sampled:
            return
        states = [sequence.state for sequence, _ in sampled]
        selections = select_tokens(logits, states, [row_input.logit_count for _, row_input in sampled])
        for (sequence, row_input), selected_tokens in zip(sampled, selections, strict=True):
            draft = row_input.tokens[len(row_input.tokens) - row_input.logit_count + 1 :]
            rejected_count = len(draft) - sequence.state.append_selected_tokens(selected_tokens, draft)
            # The last token is always an input of the next pass, which needs its logits.
            last_position = len(sequence.prompt) + len(sequence.state.tokens) - 1
            sequence.cached_length = min(sequence.cached_length - rejected_count, last_position)

    def _schedule_inputs(
        self, sequences: Sequence[_ActiveSequence], drafter: NgramDrafter, max_logit_rows: int
    ) -> list[tuple[_ActiveSequence, RowInput]]:
        """Schedule every prefilled sequence, and as many prompt tokens as then fit the pass. Sort them by row."""
        pass_cost = min(self._profile.pass_cost / len(sequences), _MAX_PASS_COST_PER_SEQUENCE)
        max_draft_length = max_logit_rows // len(sequences) - 1
        token_budget = self._profile.max_pass_tokens
        scheduled = []
        for sequence in sorted(sequences, key=lambda sequence: not sequence.is_prefilled):
            if not sequence.is_prefilled and token_budget <= 0:
                break
            tokens = sequence.get_uncached_tokens()
            if not sequence.is_prefilled and len(tokens) > token_budget:
                row_input = RowInput(sequence.row, sequence.cached_length, tokens[:token_budget], 0)
            else:
                state = sequence.state
                draft_limit = min(max_draft_length, state.max_tokens - len(state.tokens) - 1)
                if not sequence.is_prefilled:
                    draft_limit = min(draft_limit, token_budget - len(tokens))
                draft = drafter.draft_tokens(state.tokens, pass_cost)[:draft_limit]
                row_input = RowInput(sequence.row, sequence.cached_length, tokens + draft, len(draft) + 1)
            scheduled.append((sequence, row_input))
            token_budget -= len(row_input.tokens)
        return sorted(scheduled, key=lambda item: item[0].row)


def _copy_prefilled_prompts(runner: ForwardRunner, sequences: Sequence[_ActiveSequence]) -> None:
    """Give each sequence that waits for the prefill of an equal prompt a copy of it, if the prefill is complete."""
    source_rows = []
    target_rows = []
    max_length = 0
    for sequence in sequences:
        if sequence.prompt_source and sequence.prompt_source.is_prefilled:
            source_rows.append(sequence.prompt_source.row)
            target_rows.append(sequence.row)
            sequence.cached_length = len(sequence.prompt) - 1
            sequence.prompt_source = None
            max_length = max(max_length, sequence.cached_length - runner.shared_length)
    if source_rows:
        runner.row_cache.copy_rows(source_rows, target_rows, max_length)


class PaddedDecoder:
    """Decodes with any architecture, including recurrent hybrids. It ignores `prefix_length` and `drafter`."""

    def __init__(self, model: Any, batch_size: int = _PADDED_BATCH_SIZE) -> None:
        self.model = model
        self.batch_size = batch_size

    def decode_batch(
        self, prompts: Sequence[list[int]], prefix_length: int, states: Sequence[SequenceState], drafter: NgramDrafter
    ) -> None:
        # Under LongRoPE one long sequence would change the position embeddings of the others.
        switch_length = get_rope_switch_length(get_text_config(self.model))
        can_batch = switch_length is None or max(map(len, prompts)) + states[0].max_tokens <= switch_length
        batch_size = self.batch_size if can_batch else 1
        for start_index in range(0, len(prompts), batch_size):
            batch = slice(start_index, start_index + batch_size)
            _generate_padded_batch(self.model, prompts[batch], states[batch])

    def clear_prefix_cache(self) -> None:
        """Nothing is cached between batches."""


@torch.inference_mode()
def _generate_padded_batch(model: Any, prompts: Sequence[list[int]], states: Sequence[SequenceState]) -> None:
    max_length = max(map(len, prompts))
    # Left padding repeats each prompt's first token, as a tokenizer may have no padding token.
    padded_prompts = [prompt[:1] * (max_length - len(prompt)) + prompt for prompt in prompts]
    mask_rows = [[0] * (max_length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    tokens = torch.tensor(padded_prompts, device=model.device)  # (batch, max_length)
    attention_mask = torch.tensor(mask_rows, device=model.device)  # (batch, max_length)

    def force_selected_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
        index = input_ids.shape[1] - max_length
        # A row repeats if the grammar rejects its token. It is skipped while forced tokens keep it ahead of `index`.
        while rows := [row for row, state in enumerate(states) if not state.is_done and len(state.tokens) <= index]:
            selections = select_tokens(logits[rows], [states[row] for row in rows], [1] * len(rows))
            for row, selected_tokens in zip(rows, selections, strict=True):
                states[row].append_selected_tokens(selected_tokens)
        next_tokens = [[state.tokens[min(index, len(state.tokens) - 1)]] for state in states]
        return torch.full_like(logits, -torch.inf).scatter_(1, torch.tensor(next_tokens, device=model.device), 0)

    def get_done_flags(*_: Any, **__: Any) -> Tensor:
        return torch.tensor([state.is_done for state in states], device=model.device)

    model.generate(
        input_ids=tokens,
        attention_mask=attention_mask,
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=states[0].max_tokens,
        logits_processor=[force_selected_tokens],
        stopping_criteria=[get_done_flags],
        pad_token_id=prompts[0][0],
    )
