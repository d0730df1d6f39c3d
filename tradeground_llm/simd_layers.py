"""Linear layers, the gated MLP and the RMS norm as numba kernels, for float32 inference on an AVX2 CPU.

Decoding multiplies a few rows by every weight, so its limit is the time to read the weights. These layers store them in
the order of reading, and in bfloat16 where that loses no bit, as with a checkpoint that was published in bfloat16.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tradeground_base.array_types import Float32Array
from tradeground_base.jit import jit_kernel, jitable
from tradeground_base.matmul import PANEL_WIDTH, MatrixView, can_use_matmul_kernel, multiply_matrices
from tradeground_base.openmp import run_tasks
from tradeground_base.simd import broadcast_scalar, compute_exp, load_vector, store_vector, sum_lanes

# A block of the inputs, of this many rows and features, stays in the L2 cache while all panels are multiplied by it.
_BLOCK_ROWS = 48
_BLOCK_FEATURES = 1536
# A column block of the weight stays in the L3 cache while all row blocks are multiplied by it.
_MAX_COLUMN_BLOCK_BYTES = 2**22


def can_use_simd_kernels(model: Any) -> bool:
    return model.device.type == "cpu" and model.dtype == torch.float32 and can_use_matmul_kernel()


class SimdLinear(nn.Module):
    def __init__(self, *linears: nn.Linear) -> None:
        """The outputs of several `linears` are concatenated. Either all of them have a bias, or none."""
        super().__init__()
        self.in_features = linears[0].in_features
        self.out_features = sum(linear.out_features for linear in linears)
        self.packed_weight = _pack_weight([linear.weight.detach() for linear in linears])
        has_bias = linears[0].bias is not None
        self._bias = torch.cat([linear.bias.detach() for linear in linears]).numpy() if has_bias else None
        self._padded_features = len(self.packed_weight) // self.in_features

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.multiply_rows(view_as_rows(inputs, self.in_features))
        return torch.from_numpy(outputs.reshape(*inputs.shape[:-1], self.out_features))

    def multiply_rows(self, rows: Float32Array) -> Float32Array:
        """Map a contiguous array of shape (rows, in features) to one of shape (rows, out features)."""
        outputs = np.empty((len(rows), self._padded_features), np.float32)
        _apply_linear(rows, self.packed_weight, outputs, torch.get_num_threads())
        if self._padded_features != self.out_features:
            outputs = outputs[:, : self.out_features].copy()
        if self._bias is not None:
            outputs += self._bias
        return outputs


class SimdGatedMlp(nn.Module):
    """Llama's SwiGLU MLP. Its intermediate size must be a multiple of `PANEL_WIDTH`."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_and_up = SimdLinear(mlp.gate_proj, mlp.up_proj)
        self.down = SimdLinear(mlp.down_proj)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = view_as_rows(inputs, self.gate_and_up.in_features)
        hidden = np.empty((len(rows), self.down.in_features), np.float32)
        _apply_gate(self.gate_and_up.multiply_rows(rows), hidden, torch.get_num_threads())
        return torch.from_numpy(self.down.multiply_rows(hidden).reshape(inputs.shape))


class SimdRmsNorm(nn.Module):
    """The length of `weight` must be a multiple of `PANEL_WIDTH`."""

    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon
        self._scales = weight.detach().numpy()

    def forward(self, inputs: Tensor) -> Tensor:
        rows = view_as_rows(inputs, len(self._scales))
        outputs = np.empty_like(rows)
        _normalize_rows(rows, self._scales, self.epsilon, outputs)
        return torch.from_numpy(outputs.reshape(inputs.shape))


def view_as_rows(inputs: Tensor, feature_count: int) -> Float32Array:
    """Return a contiguous array of shape (rows, `feature_count`). The kernels rely on this check of the shape."""
    return np.ascontiguousarray(inputs.numpy()).reshape(inputs.shape[:-1].numel(), feature_count)


def _pack_weight(weights: Sequence[Tensor]) -> NDArray[Any]:
    """Stack `weights` in a flat array, ordered by block of input features, panel, input feature and output feature."""
    # A float32 value is a bfloat16 value followed by 16 more bits.
    if not any(np.bitwise_or.reduce(weight.numpy().view(np.uint32), axis=None) & 0xFFFF for weight in weights):
        weights = [weight.bfloat16().view(torch.int16) for weight in weights]
    padding = weights[0].new_zeros(-sum(map(len, weights)) % PANEL_WIDTH, weights[0].shape[1])
    panels = torch.cat([*weights, padding]).unflatten(0, (-1, PANEL_WIDTH))
    if panels.dtype == torch.int16:
        panels = panels.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.cat([block.mT.flatten() for block in panels.split(_BLOCK_FEATURES, dim=2)]).numpy()


@jit_kernel
def _apply_linear(inputs: Float32Array, weight: NDArray[Any], outputs: Float32Array, thread_count: int) -> None:
    row_block_count = (len(inputs) + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    blocks_per_thread = weight.size * weight.itemsize // (_MAX_COLUMN_BLOCK_BYTES * thread_count) + 1
    column_block_count = min(outputs.shape[1] // PANEL_WIDTH, blocks_per_thread * thread_count)
    arguments = (inputs, weight, outputs, row_block_count, column_block_count)
    run_tasks(_multiply_block, row_block_count * column_block_count, thread_count, arguments)


@jitable
def _multiply_block(
    task_index: int,
    thread_index: int,
    inputs: Float32Array,
    weight: NDArray[Any],
    outputs: Float32Array,
    row_block_count: int,
    column_block_count: int,
) -> None:
    input_size = inputs.shape[1]
    output_size = outputs.shape[1]
    column_block, row_block = divmod(task_index, row_block_count)
    first_row, row_count = _split_evenly(len(inputs), row_block_count, row_block)
    first_panel, panel_count = _split_evenly(output_size // PANEL_WIDTH, column_block_count, column_block)
    result = MatrixView(outputs, first_row * output_size + first_panel * PANEL_WIDTH, output_size)
    for first_feature in range(0, input_size, _BLOCK_FEATURES):
        feature_count = min(_BLOCK_FEATURES, input_size - first_feature)
        panel_size = feature_count * PANEL_WIDTH
        left = MatrixView(inputs, first_row * input_size + first_feature, input_size)
        right = MatrixView(weight, first_feature * output_size + first_panel * panel_size, panel_size)
        multiply_matrices(left, right, result, row_count, feature_count, panel_count, first_feature > 0)


@jitable
def _split_evenly(item_count: int, part_count: int, part_index: int) -> tuple[int, int]:
    """Return the first item and the item count of one part."""
    first_item = item_count * part_index // part_count
    return first_item, item_count * (part_index + 1) // part_count - first_item


@jit_kernel
def _apply_gate(inputs: Float32Array, outputs: Float32Array, thread_count: int) -> None:
    """Write `silu(gates) * values` to `outputs`. Each row of `inputs` holds the gates and then the values."""
    run_tasks(_gate_row, len(inputs), thread_count, (inputs, outputs))


@jitable
def _gate_row(row: int, thread_index: int, inputs: Float32Array, outputs: Float32Array) -> None:
    size = outputs.shape[1]
    for column in range(0, size, PANEL_WIDTH):
        gate = load_vector(inputs[row], column)
        value = load_vector(inputs[row], size + column)
        store_vector(outputs[row], column, value * gate / (1.0 + compute_exp(0.0 - gate)))


@jit_kernel
def _normalize_rows(inputs: Float32Array, scales: Float32Array, epsilon: float, outputs: Float32Array) -> None:
    row_count, size = inputs.shape
    for row in range(row_count):
        squares = broadcast_scalar(np.float32(0))
        for column in range(0, size, PANEL_WIDTH):
            values = load_vector(inputs, row * size + column)
            squares = squares + values * values
        factor = 1 / np.sqrt(sum_lanes(squares) / size + epsilon)
        for column in range(0, size, PANEL_WIDTH):
            normalized = load_vector(inputs, row * size + column) * factor
            store_vector(outputs, row * size + column, normalized * load_vector(scales, column))
