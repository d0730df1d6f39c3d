"""The private names of torch that this package uses: oneDNN operators, and attention that returns its log-sum-exp.

`onednn_layers.check_mkldnn_operators` and `decoding.create_decoder` compare them with public operators before use.
"""

from typing import Literal

import torch
from torch import Tensor


def pack_linear_weight(weight: Tensor, row_count: int) -> Tensor:
    """Reorder `weight`, shape (out features, in features), into oneDNN's layout for inputs of `row_count` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, row_count)


def apply_packed_linear(
    inputs: Tensor, packed_weight: Tensor, bias: Tensor | None, activation: Literal["none", "swish"] = "none"
) -> Tensor:
    """Return `activation(linear(inputs))`, shape (..., out features), from one fused kernel."""
    return torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, activation, [], "")


def apply_gated_packed_linear(inputs: Tensor, gate: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `gate * linear(inputs)`, shape (..., out features), from one fused kernel."""
    return torch.ops.mkldnn._linear_pointwise.binary(inputs, gate, packed_weight, bias, "mul")


def compute_cpu_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output of `scaled_dot_product_attention`, and the log-sum-exp, shape (rows, heads, queries)."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        queries, keys, values, attn_mask=mask, scale=scale
    )


def compute_flash_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    query_starts: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor | None,
    max_query_length: int,
    max_key_length: int,
    is_causal: bool,
    scale: float | None,
    sliding_window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return FlashAttention's output over sequences of variable length, and the log-sum-exp, shape (heads, tokens).

    `query`, `keys` and `values` have shape (tokens, heads, head size). `query_starts` and `key_starts` are int32 and
    have shape (sequences + 1,). A sequence's last query is aligned with the last of its `key_lengths` keys. The output
    of a token outside all sequences is uninitialized. `varlen_attn` has no argument for `key_lengths` in torch 2.11.
    """
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        query,
        keys,
        values,
        query_starts,
        key_starts,
        max_query_length,
        max_key_length,
        dropout_p=0.0,
        is_causal=is_causal,
        return_debug_mask=False,
        scale=scale,
        window_size_left=sliding_window - 1 if sliding_window else None,
        window_size_right=0 if sliding_window else None,
        seqused_k=key_lengths,
    )
    return output, logsumexp
