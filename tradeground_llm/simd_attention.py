"""Causal attention over a shared prefix and a row's own cache, as numba kernels that need no padding and no mask.

A pass is described by `spans`, of shape (spans, 4). A span is a run of consecutive tokens of one sequence: its cache
row, its first slot in that row, its first token in the pass, and its token count. One task computes one span, for the
query heads of one key head. Queries, keys, values and outputs have shape (tokens, heads, head size).
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from tradeground_base.array_types import Float32Array, IndexArray
from tradeground_base.jit import jit_kernel, jitable
from tradeground_base.matmul import PANEL_WIDTH, MatrixView, multiply_matrices
from tradeground_base.openmp import run_tasks
from tradeground_base.simd import (
    broadcast_scalar,
    compute_exp,
    find_max_lane,
    load_vector,
    select_less,
    store_vector,
    sum_lanes,
)

MAX_SPAN_TOKENS = 12


class LayerCache(NamedTuple):
    """Holds each head's keys and values as the panels of `multiply_matrices`, so that a product reads them in order."""

    keys: Float32Array
    """Shape (rows, key heads, slots / PANEL_WIDTH, head size, PANEL_WIDTH)."""
    values: Float32Array
    """Shape (rows, key heads, head size / PANEL_WIDTH, slots, PANEL_WIDTH)."""


@jit_kernel
def update_cache(
    spans: IndexArray, keys: Float32Array, values: Float32Array, cache: LayerCache, thread_count: int
) -> None:
    run_tasks(_write_span, len(spans), thread_count, (spans, keys, values, cache))


@jitable
def _write_span(
    span: int, thread_index: int, spans: IndexArray, keys: Float32Array, values: Float32Array, cache: LayerCache
) -> None:
    _, head_count, head_size = keys.shape
    slot_count = cache.values.shape[3]
    row, first_slot, first_token, token_count = _read_span(spans, span)
    for head in range(head_count):
        for index in range(token_count):
            token = first_token + index
            slot = first_slot + index
            key_panel = cache.keys[row, head, slot // PANEL_WIDTH]
            for feature in range(head_size):
                key_panel[feature, slot % PANEL_WIDTH] = keys[token, head, feature]
            for feature in range(0, head_size, PANEL_WIDTH):
                vector = load_vector(values, (token * head_count + head) * head_size + feature)
                panel_offset = ((row * head_count + head) * head_size + feature) * slot_count
                store_vector(cache.values, panel_offset + slot * PANEL_WIDTH, vector)


def compute_span_attention(
    spans: IndexArray,
    queries: Float32Array,
    cache: LayerCache,
    prefix: LayerCache,
    prefix_length: int,
    scale: float,
    thread_count: int,
) -> Float32Array:
    """Each query attends to the first `prefix_length` slots of `prefix`, and to its row of `cache` up to its slot."""
    _, head_count, head_size = queries.shape
    # A workspace row holds one query, which its output later replaces, and then its scores for the two caches.
    row_size = head_size + _count_panels(prefix_length) * PANEL_WIDTH + cache.values.shape[3]
    query_count = MAX_SPAN_TOKENS * head_count // cache.keys.shape[1]
    # Unlike NumPy, torch aligns an array to a cache line.
    workspaces = torch.empty(thread_count, query_count, row_size, dtype=torch.float32).numpy()
    outputs = np.empty_like(queries)
    _attend_spans((spans, queries, cache, prefix, prefix_length, scale, workspaces, outputs), thread_count)
    return outputs


@jit_kernel
def _attend_spans(arguments: tuple[Any, ...], thread_count: int) -> None:
    spans, _, cache = arguments[:3]
    run_tasks(_attend_span, len(spans) * cache.keys.shape[1], thread_count, arguments)


@jitable
def _attend_span(
    task_index: int,
    thread_index: int,
    spans: IndexArray,
    queries: Float32Array,
    cache: LayerCache,
    prefix: LayerCache,
    prefix_length: int,
    scale: float,
    workspaces: Float32Array,
    outputs: Float32Array,
) -> None:
    key_head, span = divmod(task_index, len(spans))
    row, first_slot, first_token, token_count = _read_span(spans, span)
    _, head_count, head_size = queries.shape
    group_size = head_count // cache.keys.shape[1]
    query_count = token_count * group_size
    own_head = row * cache.keys.shape[1] + key_head
    own_length = first_slot + token_count
    workspace = workspaces[thread_index]
    row_size = workspace.shape[1]
    prefix_column = head_size
    own_column = prefix_column + _count_panels(prefix_length) * PANEL_WIDTH
    end_column = own_column + _count_panels(own_length) * PANEL_WIDTH

    for index in range(token_count):
        for member in range(group_size):
            offset = ((first_token + index) * head_count + key_head * group_size + member) * head_size
            _copy_scaled(queries, offset, workspace, (index * group_size + member) * row_size, head_size, scale)
    _compute_scores(workspace, query_count, prefix_column, prefix.keys, key_head, prefix_length)
    _compute_scores(workspace, query_count, own_column, cache.keys, own_head, own_length)
    for query in range(query_count):
        _mask_scores(workspace[query], prefix_column + prefix_length, own_column)
        _mask_scores(workspace[query], own_column + first_slot + query // group_size + 1, end_column)
        _apply_softmax(workspace[query], prefix_column, end_column)
    _sum_values(workspace, query_count, prefix_column, prefix.values, key_head, prefix_length, False)
    _sum_values(workspace, query_count, own_column, cache.values, own_head, own_length, True)
    for index in range(token_count):
        for member in range(group_size):
            offset = ((first_token + index) * head_count + key_head * group_size + member) * head_size
            _copy_scaled(workspace, (index * group_size + member) * row_size, outputs, offset, head_size, 1.0)


@jitable
def _read_span(spans: IndexArray, span: int) -> tuple[int, int, int, int]:
    return spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]


@jitable
def _count_panels(length: int) -> int:
    return (length + PANEL_WIDTH - 1) // PANEL_WIDTH


@jitable
def _copy_scaled(
    source: Float32Array, source_offset: int, target: Float32Array, target_offset: int, count: int, scale: float
) -> None:
    for index in range(0, count, PANEL_WIDTH):
        store_vector(target, target_offset + index, load_vector(source, source_offset + index) * scale)


@jitable
def _compute_scores(
    workspace: Float32Array, query_count: int, column: int, keys: Float32Array, head: int, length: int
) -> None:
    """Write the scores of the first `length` keys from `column` on. `head` counts the heads of all cache rows."""
    _, _, panel_count, head_size, _ = keys.shape
    panel_size = head_size * PANEL_WIDTH
    queries = MatrixView(workspace, 0, workspace.shape[1])
    key_matrix = MatrixView(keys, head * panel_count * panel_size, panel_size)
    scores = MatrixView(workspace, column, workspace.shape[1])
    multiply_matrices(queries, key_matrix, scores, query_count, head_size, _count_panels(length), False)


@jitable
def _mask_scores(scores: Float32Array, start_column: int, end_column: int) -> None:
    for column in range(start_column, end_column):
        scores[column] = -np.inf


@jitable
def _apply_softmax(scores: Float32Array, start_column: int, end_column: int) -> None:
    maxima = broadcast_scalar(np.float32(-np.inf))
    for column in range(start_column, end_column, PANEL_WIDTH):
        vector = load_vector(scores, column)
        maxima = select_less(maxima, vector, vector, maxima)
    max_score = find_max_lane(maxima)
    totals = broadcast_scalar(np.float32(0))
    for column in range(start_column, end_column, PANEL_WIDTH):
        weights = compute_exp(load_vector(scores, column) - max_score)
        store_vector(scores, column, weights)
        totals = totals + weights
    _copy_scaled(scores, start_column, scores, start_column, end_column - start_column, 1 / sum_lanes(totals))


@jitable
def _sum_values(
    workspace: Float32Array,
    query_count: int,
    column: int,
    values: Float32Array,
    head: int,
    length: int,
    accumulates: bool,
) -> None:
    """Weight the first `length` values by the probabilities from `column` on, and write the sums over the queries."""
    _, _, panel_count, slot_count, _ = values.shape
    panel_size = slot_count * PANEL_WIDTH
    probabilities = MatrixView(workspace, column, workspace.shape[1])
    value_matrix = MatrixView(values, head * panel_count * panel_size, panel_size)
    sums = MatrixView(workspace, 0, workspace.shape[1])
    multiply_matrices(probabilities, value_matrix, sums, query_count, length, panel_count, accumulates)
