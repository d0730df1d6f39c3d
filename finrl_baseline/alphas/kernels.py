"""The compiled interpreter of a program's steps. Each operation computes `FLOAT64_WIDTH` rows per instruction.

All intermediate series lie in the flat array `memory`. In the helpers, `x` and `y` are the offsets in `memory` of the
current rows of two series. Covariances are summed over differences from the current row, which avoids cancellation.
"""

from enum import IntEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from playground.engine.state import RecordArray
from tradeground_base.array_types import Float64Array
from tradeground_base.jit import jit_kernel, jitable
from tradeground_base.simd import (
    COUNTER_ZERO,
    FLOAT64_WIDTH,
    SimdVector,
    broadcast_scalar,
    compute_sqrt,
    increment_if_less,
    load_vector,
    select_less,
    store_vector,
)

RELATIVE_TOLERANCE = 1e-13
"""Values that differ by less than this fraction of their magnitude are treated as equal."""
# Adding and subtracting this rounds to ten digits, so that mathematically equal correlations compare as equal.
ROUNDING_OFFSET = 1.5 * 2**20
BLOCK_ROWS = 32
"""A long covariance is assembled from windows of this length, which is a multiple of `FLOAT64_WIDTH`."""
MOMENT_COUNT = 5
MomentSums = tuple[SimdVector, SimdVector, SimdVector, SimdVector, SimdVector]
"""The sums of dx, dy, dx * dx, dy * dy and dx * dy."""


@jitable
def create_zero_sums() -> MomentSums:
    zeros = broadcast_scalar(0.0)
    return zeros, zeros, zeros, zeros, zeros


@jitable
def accumulate_rows(sums: MomentSums, memory: Float64Array, x: int, y: int, first_lag: int, window: int) -> MomentSums:
    """Add the rows at the lags [first_lag, window) to `sums`."""
    sum_x, sum_y, sum_xx, sum_yy, sum_xy = sums
    current_x = load_vector(memory, x)
    current_y = load_vector(memory, y)
    for lag in range(first_lag, window):
        dx = load_vector(memory, x - lag) - current_x
        dy = load_vector(memory, y - lag) - current_y
        sum_x = sum_x + dx
        sum_y = sum_y + dy
        sum_xx = sum_xx + dx * dx
        sum_yy = sum_yy + dy * dy
        sum_xy = sum_xy + dx * dy
    return sum_x, sum_y, sum_xx, sum_yy, sum_xy


@jitable
def store_block_sums(
    memory: Float64Array, block_sums: Float64Array, x: int, y: int, first_row: int, row_count: int
) -> None:
    """Store the sums of every rolling window of `BLOCK_ROWS` rows. Longer windows are assembled from them."""
    for row in range(first_row, row_count, FLOAT64_WIDTH):
        sums = accumulate_rows(create_zero_sums(), memory, x + row, y + row, 1, BLOCK_ROWS)
        for moment in range(MOMENT_COUNT):
            store_vector(block_sums, MOMENT_COUNT * (row - first_row) + moment * FLOAT64_WIDTH, sums[moment])


@jitable
def accumulate_blocks(
    memory: Float64Array, block_sums: Float64Array, x: int, y: int, window: int, first_block_index: int
) -> MomentSums:
    """Return a long window's sums, by recentering each block's sums from its last row to the current row."""
    sum_x, sum_y, sum_xx, sum_yy, sum_xy = create_zero_sums()
    block_count = window // BLOCK_ROWS
    for block in range(block_count):
        offset = (first_block_index + block * BLOCK_ROWS) * MOMENT_COUNT
        lag = (block_count - 1 - block) * BLOCK_ROWS
        dx = load_vector(memory, x - lag) - load_vector(memory, x)
        dy = load_vector(memory, y - lag) - load_vector(memory, y)
        block_x = load_vector(block_sums, offset)
        block_y = load_vector(block_sums, offset + FLOAT64_WIDTH)
        recentered_x = block_x + dx * float(BLOCK_ROWS)
        recentered_y = block_y + dy * float(BLOCK_ROWS)
        sum_x = sum_x + recentered_x
        sum_y = sum_y + recentered_y
        sum_xx = sum_xx + load_vector(block_sums, offset + 2 * FLOAT64_WIDTH) + dx * (block_x + recentered_x)
        sum_yy = sum_yy + load_vector(block_sums, offset + 3 * FLOAT64_WIDTH) + dy * (block_y + recentered_y)
        sum_xy = sum_xy + load_vector(block_sums, offset + 4 * FLOAT64_WIDTH) + dx * recentered_y + dy * block_x
    return accumulate_rows((sum_x, sum_y, sum_xx, sum_yy, sum_xy), memory, x, y, block_count * BLOCK_ROWS, window)


@jitable
def store_covariance(
    sums: MomentSums, memory: Float64Array, x: int, y: int, window: int, result: int, norm_product: int
) -> None:
    """Store the centered sum_xy at `result`, and sum_xx * sum_yy, or 0 for a constant series, at `norm_product`."""
    sum_x, sum_y, sum_xx, sum_yy, sum_xy = sums
    current_x = load_vector(memory, x)
    current_y = load_vector(memory, y)
    mean_x = sum_x * (1 / window)
    mean_y = sum_y * (1 / window)
    sum_xx = sum_xx - sum_x * mean_x
    sum_yy = sum_yy - sum_y * mean_y
    sum_xy = sum_xy - sum_x * mean_y
    product = select_less(current_x * current_x * RELATIVE_TOLERANCE**2, sum_xx, sum_xx * sum_yy, 0.0)
    product = select_less(current_y * current_y * RELATIVE_TOLERANCE**2, sum_yy, product, 0.0)
    store_vector(memory, norm_product, product)
    store_vector(memory, result, sum_xy)


ABSOLUTE_TOLERANCE = 1e-300  # Makes zeros compare as equal.
RANK_WINDOW = 10
"""The window of the operators that are cross-sectional in the paper."""
PARTIAL_SUM_COUNT = 4
"""A long rolling sum is assembled from this many partial sums."""


class OpCode(IntEnum):
    CONSTANT = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    RATIO = auto()
    SELECT_LESS = auto()
    SQRT = auto()
    SUM = auto()
    RANK = auto()
    ARGMAX = auto()
    DECAY = auto()
    COVARIANCE = auto()
    CORRELATION = auto()
    OUTPUT = auto()


STEP_DTYPE = np.dtype(
    [
        ("operation", "i8"),
        ("first_row", "i8"),  # Relative to the chunk. It is negative if later steps read earlier rows.
        ("result", "i8"),  # The offset in `memory` of the result's row 0.
        ("operands", "i8", 4),  # The same for each operand.
        ("scratch", "i8"),  # The same for a series that the step may overwrite.
        ("window", "i8"),
        ("immediate", "f8"),  # A constant's value, the length of a partial sum, or an output's index.
    ]
)


@jit_kernel
def execute_steps(
    steps: RecordArray,
    memory: Float64Array,
    block_sums: Float64Array,
    row_count: int,
    max_magnitude: float,
    out: NDArray[Any],
    chunk_start: int,
) -> None:
    """Run `steps` on one chunk of `row_count` rows. Outputs are written to `out[:, 1 + chunk_start :]`.

    Each operation has its own loop, because dispatching once per vector is a sixth slower.
    """
    for step in steps:
        operation = step.operation
        window = step.window
        immediate = step.immediate
        result = step.result
        x = step.operands[0]
        y = step.operands[1]
        if_true = step.operands[2]
        if_false = step.operands[3]
        vector_rows = range(step.first_row, row_count, FLOAT64_WIDTH)
        if operation == OpCode.CONSTANT:
            for row in vector_rows:
                store_vector(memory, result + row, broadcast_scalar(immediate))
        elif operation == OpCode.ADD:
            for row in vector_rows:
                store_vector(memory, result + row, load_vector(memory, x + row) + load_vector(memory, y + row))
        elif operation == OpCode.SUBTRACT:
            for row in vector_rows:
                store_vector(memory, result + row, load_vector(memory, x + row) - load_vector(memory, y + row))
        elif operation == OpCode.MULTIPLY:
            for row in vector_rows:
                store_vector(memory, result + row, load_vector(memory, x + row) * load_vector(memory, y + row))
        elif operation == OpCode.DIVIDE:
            for row in vector_rows:
                store_vector(memory, result + row, load_vector(memory, x + row) / load_vector(memory, y + row))
        elif operation == OpCode.RATIO:
            for row in vector_rows:
                store_vector(
                    memory, result + row, _compute_ratio(load_vector(memory, x + row), load_vector(memory, y + row))
                )
        elif operation == OpCode.SELECT_LESS:
            for row in vector_rows:
                left = load_vector(memory, x + row)
                right = load_vector(memory, y + row)
                selected = select_less(
                    left, right, load_vector(memory, if_true + row), load_vector(memory, if_false + row)
                )
                store_vector(memory, result + row, selected)
        elif operation == OpCode.SQRT:
            for row in vector_rows:
                store_vector(memory, result + row, compute_sqrt(load_vector(memory, x + row)))
        elif operation == OpCode.SUM:
            for row in vector_rows:
                store_vector(memory, result + row, _compute_sum(memory, x + row, y + row, window, int(immediate)))
        elif operation == OpCode.RANK and window == RANK_WINDOW:  # A constant window lets LLVM unroll the loop.
            for row in vector_rows:
                store_vector(memory, result + row, _compute_rank(memory, x + row, RANK_WINDOW))
        elif operation == OpCode.RANK:
            for row in vector_rows:
                store_vector(memory, result + row, _compute_rank(memory, x + row, window))
        elif operation == OpCode.ARGMAX:
            for row in vector_rows:
                store_vector(memory, result + row, _compute_argmax(memory, x + row, window))
        elif operation == OpCode.DECAY:
            for row in vector_rows:
                store_vector(memory, result + row, _compute_linear_decay(memory, x + row, window))
        elif operation == OpCode.OUTPUT:
            values = memory[x:]
            output = out[int(immediate), 1 + chunk_start : 1 + chunk_start + row_count]
            for row in range(len(output)):
                output[row] = min(max(values[row], -max_magnitude), max_magnitude)
        else:
            _run_covariance_step(step, memory, block_sums, row_count)


@jitable
def _run_covariance_step(step: Any, memory: Float64Array, block_sums: Float64Array, row_count: int) -> None:
    """A second loop normalizes the sums. In the first, each vector would wait for its square root and division."""
    x = step.operands[0]
    y = step.operands[1]
    window = step.window
    result = step.result
    products = step.scratch
    vector_rows = range(step.first_row, row_count, FLOAT64_WIDTH)
    if window < 2 * BLOCK_ROWS:
        for row in vector_rows:
            sums = accumulate_rows(create_zero_sums(), memory, x + row, y + row, 1, window)
            store_covariance(sums, memory, x + row, y + row, window, result + row, products + row)
    else:
        first_block_row = step.first_row - (window // BLOCK_ROWS - 1) * BLOCK_ROWS
        store_block_sums(memory, block_sums, x, y, first_block_row, row_count)
        for row in vector_rows:
            sums = accumulate_blocks(memory, block_sums, x + row, y + row, window, row - step.first_row)
            store_covariance(sums, memory, x + row, y + row, window, result + row, products + row)
    is_normalized = step.operation == OpCode.CORRELATION
    for row in vector_rows:
        sum_xy = load_vector(memory, result + row)
        product = load_vector(memory, products + row)
        if is_normalized:
            value = sum_xy / compute_sqrt(product) + ROUNDING_OFFSET - ROUNDING_OFFSET
        else:
            value = sum_xy * (1 / (window - 1))
        store_vector(memory, result + row, select_less(0.0, product, value, 0.0))


@jitable
def _compute_ratio(numerator: SimdVector, denominator: SimdVector) -> SimdVector:
    quotient = numerator / denominator
    return select_less(denominator, 0.0, quotient, select_less(0.0, denominator, quotient, 0.0))


@jitable
def _compute_sum(memory: Float64Array, partial_sums: int, x: int, window: int, part_length: int) -> SimdVector:
    """Add up to `PARTIAL_SUM_COUNT` partial sums of `part_length` rows each, then the remaining rows of `x`."""
    total = load_vector(memory, partial_sums)
    part_count = min(PARTIAL_SUM_COUNT, window)
    for part_index in range(1, PARTIAL_SUM_COUNT):  # A constant trip count lets LLVM unroll the loop.
        if part_index < part_count:
            total = total + load_vector(memory, partial_sums - part_index * part_length)
    for lag in range(part_count * part_length, window):
        total = total + load_vector(memory, x - lag)
    return total


@jitable
def _compute_rank(memory: Float64Array, x: int, window: int) -> SimdVector:
    """Return the mean of the current row's minimum and maximum rank among ties, divided by `window`."""
    current = load_vector(memory, x)
    rank_sum = broadcast_scalar(COUNTER_ZERO + 2)
    tolerance = current * select_less(current, 0.0, -RELATIVE_TOLERANCE, RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCE
    lower_bound = current - tolerance
    upper_bound = current + tolerance
    for lag in range(1, window):
        lagged = load_vector(memory, x - lag)
        rank_sum = increment_if_less(rank_sum, lagged, lower_bound)
        rank_sum = increment_if_less(rank_sum, lagged, upper_bound)
    return (rank_sum - COUNTER_ZERO) * (0.5 / window)


@jitable
def _compute_argmax(memory: Float64Array, x: int, window: int) -> SimdVector:
    maximum = load_vector(memory, x)
    index = broadcast_scalar(window)
    for lag in range(1, window):
        lagged = load_vector(memory, x - lag)
        index = select_less(maximum, lagged, broadcast_scalar(window - lag), index)
        maximum = select_less(maximum, lagged, lagged, maximum)
    return index


@jitable
def _compute_linear_decay(memory: Float64Array, x: int, window: int) -> SimdVector:
    total = broadcast_scalar(0.0)
    for lag in range(window):
        total = total + load_vector(memory, x - lag) * float(window - lag)
    return total * (2 / (window * (window + 1)))
