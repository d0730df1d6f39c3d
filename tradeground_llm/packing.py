"""Run many sequences through a transformers model as one packed sequence, without padding.

Linear layers process no padding, and a shared prefix only once. Only attention must separate the sequences, so
transformers' attention interface delegates it to an `AttentionLayout`, which knows each token's row and position.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from tradeground_base.progress import log_info
from tradeground_llm.architecture import find_text_decoder, get_rope_switch_length, get_sliding_window, get_text_config
from tradeground_llm.torch_internals import compute_cpu_attention
from tradeground_llm.transformers_internals import get_attention_implementation, supports_sdpa

_ATTENTION_IMPLEMENTATION = "tradeground_packed"
KEY_LENGTH_MULTIPLE = 32
"""On a CPU, softmax is faster over a multiple of this many keys."""
_BLOCK_COLUMNS = 128
_MAX_SAVED_ATTENTION_SCORES = 2**25
_MAX_CAUSAL_PADDING_FRACTION = 1 / 3
_PROBE_ROWS = 3
_PROBE_PREFIX_LENGTH = 3
_PROBE_ROW_LENGTH = 3
_FLOAT32_TOLERANCE = 0.002
_HALF_PRECISION_TOLERANCE = 0.15


class AttentionLayout(Protocol):
    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sliding_window: int | None
    ) -> Tensor:
        """Return the attention output. All tensors have shape (tokens, heads, head size)."""


@dataclass(frozen=True)
class PartialAttention:
    """The attention of some queries over a subset of their keys."""

    output: Tensor
    """Shape (tokens, heads, head size)."""
    logsumexp: Tensor
    """The log-sum-exp of the scores, shape (tokens, heads, 1)."""

    def merge_with(self, other: "PartialAttention") -> Tensor:
        """Return the attention output over the union of both subsets, which must be disjoint."""
        other_weight = (other.logsumexp - self.logsumexp).sigmoid_()
        return self.output.lerp(other.output, other_weight.to(self.output.dtype))


def has_standard_attention(model: Any) -> bool:
    """Return whether softmax attention, without logit soft-capping, is the only operation that mixes tokens."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ["full_attention"])
    is_standard = layer_types <= {"full_attention", "sliding_attention"} and not getattr(
        config, "attn_logit_softcapping", None
    )
    return bool(is_standard and model.is_backend_compatible() and supports_sdpa(model))


def enable_packing(model: Any) -> bool:
    """Switch `model` to packed attention if that reproduces its logits on a probe. Return whether it is enabled."""
    config = get_text_config(model)
    if not has_standard_attention(model) or get_rope_switch_length(config):
        return False
    AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _compute_packed_attention)
    _, decoder = find_text_decoder(model)
    original_implementation = get_attention_implementation(config)
    if original_implementation == _ATTENTION_IMPLEMENTATION:
        return True
    shape = (_PROBE_ROWS, _PROBE_PREFIX_LENGTH + _PROBE_ROW_LENGTH)
    tokens = torch.randint(config.vocab_size // 2, shape, generator=torch.Generator().manual_seed(0))
    tokens[:, :_PROBE_PREFIX_LENGTH] = tokens[0, :_PROBE_PREFIX_LENGTH].clone()
    tokens = tokens.to(model.device)
    with torch.no_grad(), disable_dropout(model):
        expected_logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
        decoder.set_attn_implementation(_ATTENTION_IMPLEMENTATION)
        try:
            mismatch = _find_packing_mismatch(model, tokens, expected_logits)
        except Exception as error:  # an architecture can reject the layout in any way
            mismatch = f"{type(error).__name__}: {error}"
    if mismatch:
        decoder.set_attn_implementation(original_implementation)
        log_info(
            f"Packed attention does not reproduce this {config.model_type} model ({mismatch}). Using padded batches."
        )
    return not mismatch


@contextmanager
def disable_packing(model: Any) -> Iterator[None]:
    """Within the block `model` takes ordinary batches, as transformers' `generate` requires."""
    if get_attention_implementation(get_text_config(model)) != _ATTENTION_IMPLEMENTATION:
        yield
        return
    _, decoder = find_text_decoder(model)
    decoder.set_attn_implementation("sdpa")
    try:
        yield
    finally:
        decoder.set_attn_implementation(_ATTENTION_IMPLEMENTATION)


def _find_packing_mismatch(model: Any, tokens: Tensor, expected_logits: Tensor) -> str | None:
    """Describe how a packed pass over `tokens`, shape (rows, length), differs from the model's own."""
    prefix = PaddedAttentionLayout([0], [_PROBE_PREFIX_LENGTH], tokens.device)
    rows = PaddedAttentionLayout([_PROBE_PREFIX_LENGTH] * _PROBE_ROWS, [_PROBE_ROW_LENGTH] * _PROBE_ROWS, tokens.device)
    layout = _SlidingWindowRecorder(prefix, rows)
    flat_tokens = torch.cat([tokens[0, :_PROBE_PREFIX_LENGTH], tokens[:, _PROBE_PREFIX_LENGTH:].flatten()])
    logit_indices = torch.arange(_PROBE_PREFIX_LENGTH, len(flat_tokens), device=tokens.device)
    logits = compute_packed_logits(model, flat_tokens, layout.positions, logit_indices, layout)
    # The probe is shorter than any sliding window, so the windows are compared directly.
    config = get_text_config(model)
    for layer, sliding_window in layout.sliding_windows.items():
        expected_window = get_sliding_window(config, layer)
        is_reachable = expected_window is None or expected_window < config.max_position_embeddings
        if sliding_window != expected_window and is_reachable:
            return f"layer {layer} passes sliding_window={sliding_window}, and the config has {expected_window}"
    return find_logit_mismatch(logits, expected_logits[:, _PROBE_PREFIX_LENGTH:].flatten(0, 1), model.dtype)


def find_logit_mismatch(logits: Tensor, expected_logits: Tensor, dtype: torch.dtype) -> str | None:
    """Describe the error of `logits`, shape (tokens, vocabulary), if it exceeds the rounding error of `dtype`."""
    expected = expected_logits.float()
    # The median ignores a token that rounding routes to another expert.
    errors = (logits.float() - expected).std(-1) / expected.std(-1).clamp(min=1e-6)
    error = errors.median().item()
    tolerance = _FLOAT32_TOLERANCE if dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    return f"relative error {error:.2g} in the logits" if error > tolerance else None


@contextmanager
def disable_dropout(model: Any) -> Iterator[None]:
    """Like `eval()`, but not for 4-bit layers: bitsandbytes would repack their weights for CPU inference."""
    training_flags = {module: module.training for module in model.modules()}
    for module in training_flags:
        module.training = type(module).__module__.startswith("bitsandbytes")
    try:
        yield
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training


def run_packed_forward(
    model: Any, tokens: Tensor, positions: Tensor, logit_indices: Tensor, layout: AttentionLayout
) -> Any:
    """Return the model output for `tokens` at `positions`, both of shape (tokens,).

    Logits are computed only at `logit_indices`, because the output layer is a large part of a small model.
    """
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    return model(**inputs, logits_to_keep=logit_indices, use_cache=False, layout=layout)


def compute_packed_logits(
    model: Any, tokens: Tensor, positions: Tensor, logit_indices: Tensor, layout: AttentionLayout
) -> Tensor:
    """Return logits of shape (logit indices, vocabulary)."""
    return run_packed_forward(model, tokens, positions, logit_indices, layout).logits.squeeze(0)


def copy_to_device(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy `values` to `device`. Unlike `torch.tensor`, this does not wait for the work queued on a CUDA device."""
    return torch.from_numpy(np.ascontiguousarray(values)).to(device, non_blocking=device.type == "cuda")


def compute_common_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    # All sequences share what the lexicographically smallest and largest share.
    smallest = min(map(list, sequences), default=[])
    largest = max(map(list, sequences), default=[])
    return next((index for index, token in enumerate(smallest) if token != largest[index]), len(smallest))


class PaddedAttentionLayout:
    """Maps packed tokens to the cells of a padded (rows, columns) grid, in which attention is computed."""

    def __init__(
        self,
        start_positions: Sequence[int],
        token_counts: Sequence[int],
        device: torch.device,
        key_length_multiple: int = 1,
    ) -> None:
        """Row r has `token_counts[r]` tokens, at consecutive positions from `start_positions[r]`."""
        self.row_count = len(token_counts)
        self.column_count = max(token_counts)
        self._max_start_position = max(start_positions)
        # A causal kernel skips later keys, but needs a padding query for each position before the start.
        max_padding = _MAX_CAUSAL_PADDING_FRACTION * self.column_count
        self._can_use_causal_kernel = min(start_positions) == self._max_start_position < max_padding
        self.key_length = max(start + count for start, count in zip(start_positions, token_counts, strict=True))
        self.key_length += -self.key_length % key_length_multiple
        columns = np.arange(self.column_count)
        row_indices, column_indices = np.nonzero(columns < np.array(token_counts)[:, None])  # (tokens,) each
        cell_positions = np.array(start_positions)[:, None] + columns  # (rows, columns)
        self.row_indices = copy_to_device(row_indices, device)
        self.positions = copy_to_device(cell_positions[row_indices, column_indices], device)  # (tokens,)
        self._cell_indices = copy_to_device(row_indices * self.column_count + column_indices, device)  # (tokens,)
        self._cell_positions = copy_to_device(cell_positions, device)
        self._masks: dict[int | None, Tensor] = {}

    def pad_tokens(self, packed: Tensor) -> Tensor:
        """Scatter `packed`, shape (tokens, heads, ...), into zeros of shape (rows, heads, columns, ...)."""
        cells = packed.new_zeros(self.row_count * self.column_count, *packed.shape[1:])
        cells.index_copy_(0, self._cell_indices, packed)
        return cells.unflatten(0, (self.row_count, self.column_count)).transpose(1, 2)

    def compute_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, sliding_window: int | None
    ) -> Tensor:
        """Return the attention output for `query`. Both have shape (tokens, heads, head size).

        `keys` and `values` have shape (rows, key heads, key length, head size), and are indexed by position.
        """
        _, head_count, head_size = query.shape
        key_head_count = keys.shape[1]
        # The fused CPU kernel does not use bfloat16 arithmetic, but it saves no attention scores for the backward pass.
        score_count = self.row_count * head_count * self.column_count * self.key_length
        fits_memory = not query.requires_grad or score_count <= _MAX_SAVED_ATTENTION_SCORES
        is_blockwise = query.is_cpu and query.dtype == torch.bfloat16 and fits_memory
        if self._can_use_causal_kernel and not is_blockwise and self.key_length <= (sliding_window or math.inf):
            return self._compute_causal_attention(query, keys, values, scale)
        queries = self._pad_queries(query, key_head_count)
        mask = self._get_attention_mask(sliding_window, head_count // key_head_count, query.dtype)
        if is_blockwise:
            output = self._compute_blockwise_attention(queries * (scale or head_size**-0.5), keys, values, mask)
        else:
            output = scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=scale)
        return self._unpad_outputs(output)

    def compute_partial_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None
    ) -> PartialAttention:
        """Like `compute_attention`, but also return the log-sum-exp of the scores. The tensors must be on a CPU."""
        key_head_count = keys.shape[1]
        mask = self._get_attention_mask(None, query.shape[1] // key_head_count, query.dtype)
        output, logsumexp = compute_cpu_attention(self._pad_queries(query, key_head_count), keys, values, mask, scale)
        return PartialAttention(self._unpad_outputs(output), self._unpad_outputs(logsumexp[..., None]))

    def _pad_queries(self, query: Tensor, key_head_count: int) -> Tensor:
        """Return shape (rows, key heads, columns * group size, head size).

        The query heads that share a key head are treated as additional queries, which avoids copying the keys.
        """
        return self.pad_tokens(query.unflatten(1, (key_head_count, -1))).flatten(2, 3)

    def _unpad_outputs(self, output: Tensor) -> Tensor:
        """Invert `_pad_queries`: return shape (tokens, heads, head size)."""
        cells = output.unflatten(2, (self.column_count, -1)).transpose(1, 2)
        return cells.flatten(0, 1).flatten(1, 2).index_select(0, self._cell_indices)

    def _compute_causal_attention(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Attend without a mask, so that a GPU can use FlashAttention. All rows must start at the same position."""
        start_position = self._max_start_position
        queries = pad(self.pad_tokens(query), (0, 0, start_position, 0))  # (rows, heads, positions, head size)
        group_size = query.shape[1] // keys.shape[1]
        keys, values = (states[:, :, : queries.shape[2]].repeat_interleave(group_size, 1) for states in (keys, values))
        output = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
        return output[:, :, start_position:].transpose(1, 2).flatten(0, 1).index_select(0, self._cell_indices)

    def _compute_blockwise_attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Process blocks of columns, so that the scores fit the processor cache and later keys are skipped."""
        block_count = max(round(self.column_count / _BLOCK_COLUMNS), 1)
        block_columns = math.ceil(self.column_count / block_count)
        group_size = queries.shape[2] // self.column_count
        query_blocks = queries.split(block_columns * group_size, 2)
        mask_blocks = mask.split(block_columns * group_size, 2)
        outputs = []
        end_position = self._max_start_position
        for query_block, mask_block in zip(query_blocks, mask_blocks, strict=True):
            end_position += block_columns
            visible = slice(end_position + -end_position % KEY_LENGTH_MULTIPLE)
            scores = query_block @ keys[:, :, visible].contiguous().mT  # (rows, key heads, queries, visible keys)
            weights = scores.add_(mask_block[..., visible]).softmax(-1)
            outputs.append(weights @ values[:, :, visible])
        return torch.cat(outputs, 2) if block_count > 1 else outputs[0]

    def _get_attention_mask(self, sliding_window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        """Return the cached additive mask, shape (rows, 1, columns * group size, key length)."""
        if sliding_window not in self._masks:
            distances = self._compute_distances()[:, None]
            is_masked = (distances < 0) | (distances >= (sliding_window or self.key_length))
            mask = torch.zeros_like(distances, dtype=dtype).masked_fill_(is_masked, -torch.inf)
            self._masks[sliding_window] = mask.repeat_interleave(group_size, 2)
        return self._masks[sliding_window]

    def _compute_distances(self) -> Tensor:
        """Return query position minus key position, shape (rows, columns, key length). Negative values are masked."""
        query_positions = self._cell_positions.clamp(max=self.key_length - 1)[:, :, None]
        return query_positions - torch.arange(self.key_length, device=query_positions.device)


class TreeAttentionLayout(PaddedAttentionLayout):
    """Each row is a tree of tokens. A token attends to the shared prefix, its ancestors and itself."""

    def __init__(self, prefix_length: int, parents: Sequence[Sequence[int]], device: torch.device) -> None:
        """`parents[r][i]` is the index in row r of the parent of token i. It is less than i, and -1 for the root."""
        super().__init__([prefix_length] * len(parents), [len(row_parents) for row_parents in parents], device)
        is_visible = np.zeros((self.row_count, self.column_count, self.key_length), bool)
        is_visible[:, :, :prefix_length] = True
        is_visible[:, :, prefix_length:] = np.eye(self.column_count, dtype=bool)
        for row, row_parents in enumerate(parents):
            for column, parent in enumerate(row_parents[1:], 1):
                is_visible[row, column] |= is_visible[row, parent]
        self._is_visible = copy_to_device(is_visible, device)
        self._can_use_causal_kernel = False
        self._prefix_length = prefix_length
        self._cell_positions = self._is_visible.sum(dim=2) - 1  # (rows, columns)
        self.positions = self._cell_positions.flatten()[self._cell_indices]  # (tokens,)

    def _compute_distances(self) -> Tensor:
        prefix_positions = torch.arange(self._prefix_length, device=self._is_visible.device).expand(self.row_count, -1)
        key_positions = torch.cat([prefix_positions, self._cell_positions], dim=1)  # (rows, key length)
        return (self._cell_positions[:, :, None] - key_positions[:, None, :]).masked_fill_(~self._is_visible, -1)


@dataclass
class SharedPrefixLayout:
    """The layout of one shared prefix followed by the tokens of each row."""

    prefix: PaddedAttentionLayout
    rows: PaddedAttentionLayout

    @property
    def positions(self) -> Tensor:
        return torch.cat([self.prefix.positions, self.rows.positions])

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sliding_window: int | None
    ) -> Tensor:
        sizes = [self.prefix.column_count, len(query) - self.prefix.column_count]
        prefix_query, row_query = query.split(sizes)
        prefix_keys, row_keys = self._split_prefix(key, sizes)
        prefix_values, row_values = self._split_prefix(value, sizes)
        row_output = self.rows.compute_attention(row_query, row_keys, row_values, scale, sliding_window)
        if not self.prefix.column_count:
            return row_output
        prefix_output = self.prefix.compute_attention(prefix_query, prefix_keys, prefix_values, scale, sliding_window)
        return torch.cat([prefix_output, row_output])

    def _split_prefix(self, packed: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
        """Return the keys or values of the prefix, and those of each row with the prefix prepended."""
        packed_prefix, packed_rows = packed.split(sizes)
        prefix = packed_prefix.transpose(0, 1)[None]  # (1, key heads, prefix length, head size)
        repeated_prefix = prefix.expand(self.rows.row_count, -1, -1, -1)
        # (rows, key heads, prefix length + columns, head size)
        rows = torch.cat([repeated_prefix, self.rows.pad_tokens(packed_rows)], dim=2)
        return prefix, rows


@dataclass
class _SlidingWindowRecorder(SharedPrefixLayout):
    sliding_windows: dict[int, int | None] = field(default_factory=dict)
    """The sliding window that each layer passed to attention."""

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sliding_window: int | None
    ) -> Tensor:
        self.sliding_windows[layer] = sliding_window
        return super().compute_attention(layer, query, key, value, scale, sliding_window)


def _compute_packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    layout: AttentionLayout,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Adapt transformers' attention interface, whose inputs have shape (1, heads, tokens, head size), to `layout`."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = layout.compute_attention(module.layer_idx, query, key, value, scaling, options.get("sliding_window"))
    return output[None], None  # (1, tokens, heads, head size), and no attention weights
