"""Run the forward passes of decoding with the attention kernel of `simd_attention`, in float32 on an AVX2 CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tradeground_base.array_types import IndexArray
from tradeground_base.matmul import PANEL_WIDTH
from tradeground_llm.forward_runner import ForwardRunner, RowInput
from tradeground_llm.kv_cache import AttentionSpecs, KeyValueCache
from tradeground_llm.packing import AttentionLayout
from tradeground_llm.simd_attention import MAX_SPAN_TOKENS, LayerCache, compute_span_attention, update_cache


class _PanelCache(KeyValueCache):
    """Its tensors have the shapes of `LayerCache`."""

    def __init__(self, specs: AttentionSpecs, row_count: int, length: int, device: torch.device) -> None:
        length += -length % PANEL_WIDTH
        super().__init__(specs, row_count, length, device)
        for layer, spec in specs.items():
            head_count, head_size = spec.key_shape
            self.keys[layer] = self.keys[layer].view(row_count, head_count, -1, head_size, PANEL_WIDTH)
            self.values[layer] = self.values[layer].view(row_count, head_count, -1, length, PANEL_WIDTH)
        self.layers = {layer: LayerCache(self.keys[layer].numpy(), self.values[layer].numpy()) for layer in specs}

    def copy_rows(self, source_rows: Sequence[int], target_rows: Sequence[int], length: int) -> None:
        panel_count = -(-length // PANEL_WIDTH)
        for keys, values in zip(self.keys.values(), self.values.values(), strict=True):
            keys[target_rows, :, :panel_count] = keys[source_rows, :, :panel_count]
            values[target_rows, :, :, :length] = values[source_rows, :, :, :length]


class SimdRunner(ForwardRunner):
    cache_class = _PanelCache
    prefix_cache: _PanelCache

    @classmethod
    def supports_attention(cls, model: Any, specs: AttentionSpecs) -> bool:
        has_whole_panels = all(spec.key_shape[1] % PANEL_WIDTH == 0 for spec in specs.values())
        return has_whole_panels and cls.can_share_prefix(model, specs)

    def _create_layout(self, cache: Any, inputs: Sequence[RowInput]) -> AttentionLayout:
        spans = []
        first_token = 0
        for row_input in inputs:
            token_count = len(row_input.tokens)
            first_slot = row_input.start_position - self.shared_length
            if first_slot + token_count > cache.length:
                raise IndexError(f"Row {row_input.row} needs {first_slot + token_count} of {cache.length} cache slots.")
            spans += [
                (row_input.row, first_slot + index, first_token + index, min(MAX_SPAN_TOKENS, token_count - index))
                for index in range(0, token_count, MAX_SPAN_TOKENS)
            ]
            first_token += token_count
        return _SpanLayout(cache.layers, self.prefix_cache.layers, self.shared_length, np.array(spans, np.int64))


@dataclass(frozen=True)
class _SpanLayout:
    cache: dict[int, LayerCache]
    prefix_cache: dict[int, LayerCache]
    shared_length: int
    spans: IndexArray

    def compute_attention(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, sliding_window: int | None
    ) -> Tensor:
        queries, keys, values = (np.ascontiguousarray(tensor.numpy()) for tensor in (query, key, value))
        cache = self.cache[layer]
        prefix = self.prefix_cache[layer]
        scale = scale or queries.shape[-1] ** -0.5
        thread_count = torch.get_num_threads()
        update_cache(self.spans, keys, values, cache, thread_count)
        outputs = compute_span_attention(self.spans, queries, cache, prefix, self.shared_length, scale, thread_count)
        return torch.from_numpy(outputs)
