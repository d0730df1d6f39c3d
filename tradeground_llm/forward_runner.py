"""Run the forward passes of decoding over a key-value cache, on any device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tradeground_llm.kv_cache import AttentionSpecs, KeyValueCache
from tradeground_llm.packing import (
    KEY_LENGTH_MULTIPLE,
    AttentionLayout,
    PaddedAttentionLayout,
    PartialAttention,
    compute_packed_logits,
    copy_to_device,
)
from tradeground_llm.torch_internals import compute_cpu_attention

MAX_LOGIT_ROWS = 2048
"""A pass computes logits for at most this many tokens, or for one token per cache row if that is more."""


@dataclass(frozen=True)
class DeviceProfile:
    max_pass_tokens: int
    """Prompts are prefilled in chunks of this size. On a CPU, the activations then fit the processor cache."""
    pass_cost: int
    """The fixed cost of a forward pass, in input tokens. It determines the draft length."""
    group_cost: int
    """The fixed cost of attention over one group of rows, in padding tokens."""
    max_rows: int
    """The default number of concurrent sequences, if memory suffices."""


_CPU_PROFILE = DeviceProfile(max_pass_tokens=1024, pass_cost=64, group_cost=32, max_rows=64)
_ACCELERATOR_PROFILE = DeviceProfile(max_pass_tokens=8192, pass_cost=1024, group_cost=4096, max_rows=256)


def get_device_profile(model: Any) -> DeviceProfile:
    if model.device.type != "cpu":
        return _ACCELERATOR_PROFILE
    # A token costs more in float32, relative to reading the weights.
    return replace(_CPU_PROFILE, pass_cost=32) if model.dtype == torch.float32 else _CPU_PROFILE


@dataclass(frozen=True)
class RowInput:
    """The input of one cache row in one forward pass."""

    row: int
    start_position: int
    tokens: list[int]
    logit_count: int
    """Logits are computed for this many of the last `tokens`."""


def list_logit_indices(inputs: Sequence[RowInput]) -> list[int]:
    """Return the indices, in the concatenated tokens of `inputs`, of those that need logits."""
    indices: list[int] = []
    token_count = 0
    for row_input in inputs:
        token_count += len(row_input.tokens)
        indices += range(token_count - row_input.logit_count, token_count)
    return indices


class ForwardRunner:
    """Owns the caches, and computes attention with torch's masked kernel on padded groups of rows."""

    cache_class = KeyValueCache

    def __init__(self, model: Any, specs: AttentionSpecs, row_count: int, length: int, prefix_length: int) -> None:
        """Each row has capacity for `length` tokens, and the prefix cache for `prefix_length`."""
        self.model = model
        self.device = model.device
        self.profile = get_device_profile(model)
        self.shares_prefix = self.can_share_prefix(model, specs)
        self.row_cache = self.cache_class(specs, row_count, length + KEY_LENGTH_MULTIPLE, self.device)
        self.prefix_cache = self.cache_class(specs, 1, prefix_length + KEY_LENGTH_MULTIPLE, self.device)
        self.max_logit_rows = max(MAX_LOGIT_ROWS, row_count)
        self.shared_length = 0
        """The number of leading positions that attention reads from the prefix cache, and that the rows omit."""

    @classmethod
    def can_share_prefix(cls, model: Any, specs: AttentionSpecs) -> bool:
        """Return whether attention can read one copy of the prefix. If not, the prefix is copied into every row."""
        is_supported = all(not spec.sliding_window and spec.key_shape == spec.value_shape for spec in specs.values())
        return is_supported and model.device.type == "cpu" and model.dtype == torch.float32

    def load_prefix(self, prefix: list[int]) -> None:
        self.shared_length = 0
        chunk_size = self.profile.max_pass_tokens
        for start in range(0, len(prefix), chunk_size):
            self._run_pass(self.prefix_cache, [RowInput(0, start, prefix[start : start + chunk_size], 1)])
        if self.shares_prefix:
            self.shared_length = len(prefix)
        else:
            self.row_cache.fill_rows(self.prefix_cache, len(prefix))

    def compute_logits(self, inputs: Sequence[RowInput]) -> Tensor:
        """Cache the tokens of `inputs`, which ascend by row, and return logits of shape (rows, vocabulary).

        The result is valid until the next call.
        """
        return self._run_pass(self.row_cache, inputs)

    def _run_pass(self, cache: KeyValueCache, inputs: Sequence[RowInput]) -> Tensor:
        layout = self._create_layout(cache, inputs)
        tokens = copy_to_device([token for row_input in inputs for token in row_input.tokens], self.device)
        ranges = [np.arange(len(row_input.tokens)) + row_input.start_position for row_input in inputs]
        positions = copy_to_device(np.concatenate(ranges), self.device)
        logit_indices = list_logit_indices(inputs)
        # Some output layers reject an empty input.
        index_tensor = copy_to_device(np.array(logit_indices or [0]), self.device)
        return compute_packed_logits(self.model, tokens, positions, index_tensor, layout)[: len(logit_indices)]

    def _create_layout(self, cache: KeyValueCache, inputs: Sequence[RowInput]) -> AttentionLayout:
        groups = [
            _RowGroup.from_inputs(group, self.shared_length, self.device)
            for group in _group_rows(inputs, self.profile.group_cost)
        ]
        return _CachedAttentionLayout(cache, groups, self.prefix_cache, self.shared_length)


def _group_rows(inputs: Sequence[RowInput], group_cost: int) -> list[list[RowInput]]:
    """Split `inputs` where the next row would add more than `group_cost` padding tokens to its group."""
    groups = [[inputs[0]]]
    column_count = len(inputs[0].tokens)
    for row_input in inputs[1:]:
        group = groups[-1]
        token_count = len(row_input.tokens)
        cell_count = (group[-1].row + 1 - group[0].row) * column_count
        column_count = max(column_count, token_count)
        extended_cell_count = (row_input.row + 1 - group[0].row) * column_count
        if extended_cell_count - cell_count - token_count <= group_cost:
            group.append(row_input)
        else:
            groups.append([row_input])
            column_count = token_count
    return groups


@dataclass(frozen=True)
class _RowGroup:
    rows: slice
    layout: PaddedAttentionLayout

    @classmethod
    def from_inputs(cls, inputs: Sequence[RowInput], shared_length: int, device: torch.device) -> "_RowGroup":
        first_row = inputs[0].row
        row_count = inputs[-1].row + 1 - first_row
        start_offsets = [0] * row_count
        token_counts = [0] * row_count
        for row_input in inputs:
            start_offsets[row_input.row - first_row] = row_input.start_position - shared_length
            token_counts[row_input.row - first_row] = len(row_input.tokens)
        layout = PaddedAttentionLayout(start_offsets, token_counts, device, KEY_LENGTH_MULTIPLE)
        return cls(slice(first_row, first_row + row_count), layout)

    def update_cache(self, cached: Tensor, entries: Tensor) -> Tensor:
        """Write `entries`, and return the group's part of `cached`, shape (rows, key heads, key length, head size)."""
        group_cache = cached[self.rows, : self.layout.key_length]
        group_cache[self.layout.row_indices, self.layout.positions] = entries.to(cached.dtype)
        return group_cache.transpose(1, 2)


@dataclass(frozen=True)
class _CachedAttentionLayout:
    cache: KeyValueCache
    groups: list[_RowGroup]
    prefix_cache: KeyValueCache
    shared_length: int

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sliding_window: int | None
    ) -> Tensor:
        outputs = []
        logsumexps = []
        end_index = 0
        for group in self.groups:
            tokens = slice(end_index, end_index + len(group.layout.positions))
            end_index = tokens.stop
            keys = group.update_cache(self.cache.keys[layer], key[tokens])
            values = group.update_cache(self.cache.values[layer], value[tokens])
            if self.shared_length:
                attention = group.layout.compute_partial_attention(query[tokens], keys, values, scale)
                outputs.append(attention.output)
                logsumexps.append(attention.logsumexp)
            else:
                outputs.append(group.layout.compute_attention(query[tokens], keys, values, scale, sliding_window))
        if not self.shared_length:
            return torch.cat(outputs)
        row_attention = PartialAttention(torch.cat(outputs), torch.cat(logsumexps))
        return row_attention.merge_with(self._attend_to_prefix(layer, query, scale))

    def _attend_to_prefix(self, layer: int, query: Tensor, scale: float | None) -> PartialAttention:
        # (1, key heads, prefix length, head size)
        keys = self.prefix_cache.keys[layer][:, : self.shared_length].transpose(1, 2)
        values = self.prefix_cache.values[layer][:, : self.shared_length].transpose(1, 2)
        # (1, key heads, tokens * group size, head size)
        queries = query.unflatten(1, (keys.shape[1], -1)).transpose(0, 1).flatten(1, 2)[None]
        output, logsumexp = compute_cpu_attention(queries, keys, values, None, scale)

        def restore_heads(grouped: Tensor) -> Tensor:
            return grouped[0].unflatten(1, (len(query), -1)).transpose(0, 1).flatten(1, 2)

        return PartialAttention(restore_heads(output), restore_heads(logsumexp[..., None]))
