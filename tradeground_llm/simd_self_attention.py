"""Llama's self-attention module on the numba kernels, with one product for the queries, keys and values.

In a small model, the tensor operations around transformers' attention call take longer than the attention itself.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tradeground_base.array_types import Float32Array
from tradeground_base.jit import jit_kernel, jitable
from tradeground_llm.architecture import get_sliding_window
from tradeground_llm.packing import AttentionLayout
from tradeground_llm.simd_layers import SimdLinear, view_as_rows

# Each rotates whole heads, by halves, and has no norm on its queries and keys.
_ATTENTION_CLASS_NAMES = ("LlamaAttention", "MistralAttention", "Qwen2Attention")


class SimdSelfAttention(nn.Module):
    """It runs in packed passes only."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.layer_index = attention.layer_idx
        self.scale = attention.scaling
        self.sliding_window = get_sliding_window(attention.config, attention.layer_idx)
        self.head_size = attention.head_dim
        self.head_count = attention.q_proj.out_features // self.head_size
        self.key_head_count = attention.k_proj.out_features // self.head_size
        self.input_projection = SimdLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output_projection = SimdLinear(attention.o_proj)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], layout: AttentionLayout, **_: Any
    ) -> tuple[Tensor, None]:
        """`hidden_states` has shape (1, tokens, hidden size), and the cosines and sines (1, tokens, head size)."""
        rows = view_as_rows(hidden_states, self.input_projection.in_features)
        heads = self.input_projection.multiply_rows(rows).reshape(len(rows), -1, self.head_size)
        cosines, sines = (tensor.numpy().reshape(len(rows), self.head_size) for tensor in position_embeddings)
        queries, keys, values = (
            np.empty((len(rows), count, self.head_size), np.float32)
            for count in (self.head_count, self.key_head_count, self.key_head_count)
        )
        _split_and_rotate(heads, cosines, sines, queries, keys, values)
        query, key, value = map(torch.from_numpy, (queries, keys, values))
        outputs = layout.compute_attention(self.layer_index, query, key, value, self.scale, self.sliding_window)
        return self.output_projection(outputs.reshape(1, len(rows), -1)), None


def is_unadapted_llama_attention(layer: Any) -> bool:
    if type(layer).__name__ not in _ATTENTION_CLASS_NAMES:
        return False
    return all(type(linear) is nn.Linear for linear in (layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj))


@jit_kernel
def _split_and_rotate(
    heads: Float32Array,
    cosines: Float32Array,
    sines: Float32Array,
    queries: Float32Array,
    keys: Float32Array,
    values: Float32Array,
) -> None:
    """Copy `heads` to `queries`, `keys` and `values`, with rotary position embeddings applied to the first two."""
    token_count, head_count, head_size = queries.shape
    key_head_count = keys.shape[1]
    for token in range(token_count):
        for head in range(head_count):
            _rotate_head(heads[token, head], cosines[token], sines[token], queries[token, head])
        for head in range(key_head_count):
            _rotate_head(heads[token, head_count + head], cosines[token], sines[token], keys[token, head])
            value_head = heads[token, head_count + key_head_count + head]
            for feature in range(head_size):
                values[token, head, feature] = value_head[feature]


@jitable
def _rotate_head(head: Float32Array, cosines: Float32Array, sines: Float32Array, out: Float32Array) -> None:
    half_size = len(head) // 2
    for first in range(half_size):
        second = first + half_size
        out[first] = head[first] * cosines[first] - head[second] * sines[first]
        out[second] = head[second] * cosines[second] + head[first] * sines[second]
