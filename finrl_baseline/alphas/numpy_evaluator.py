"""Evaluates a program's steps on whole columns with NumPy: the compiled kernel's reference and its fallback."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finrl_baseline.alphas.kernels import (
    ABSOLUTE_TOLERANCE,
    PARTIAL_SUM_COUNT,
    RELATIVE_TOLERANCE,
    ROUNDING_OFFSET,
    OpCode,
)
from finrl_baseline.alphas.operators import ProgramStep
from tradeground_base.array_types import Float64Array

_UFUNCS: dict[OpCode, np.ufunc] = {
    OpCode.ADD: np.add,
    OpCode.SUBTRACT: np.subtract,
    OpCode.MULTIPLY: np.multiply,
    OpCode.DIVIDE: np.divide,
    OpCode.SQRT: np.sqrt,
}


def evaluate_steps(
    steps: Sequence[ProgramStep], columns: Sequence[Float64Array], max_magnitude: float, out: NDArray[Any]
) -> None:
    """Write each output, clipped to ±`max_magnitude`, to `out[output index, 1:]`. `steps` is in topological order."""
    last_readers = {operand.step: step for step in steps for operand in step.operands}
    results: dict[ProgramStep, Float64Array] = {}
    for step in steps:
        operands = [_shift_rows(results[operand.step], operand.lag) for operand in step.operands]
        if step.operation is None:
            results[step] = np.asarray(columns[int(step.immediate)], np.float64)
        elif callable(step.operation):
            results[step] = step.operation(*operands)
        elif step.operation == OpCode.CONSTANT:
            results[step] = np.full(len(columns[0]), step.immediate, np.float64)
        elif step.operation == OpCode.OUTPUT:
            out[int(step.immediate), 1:] = operands[0].clip(-max_magnitude, max_magnitude)
        else:
            results[step] = _apply_operation(step.operation, operands, step.window)
        for operand in step.operands:
            if last_readers[operand.step] is step:
                results.pop(operand.step, None)


def _apply_operation(operation: OpCode, operands: Sequence[Float64Array], window: int) -> Float64Array:
    match operation:
        case OpCode.RATIO:
            numerator, denominator = operands
            return np.where(abs(denominator) > 0, numerator / denominator, 0.0)
        case OpCode.SELECT_LESS:
            left, right, if_true, if_false = operands
            return np.where(left < right, if_true, if_false)
        case OpCode.SUM:
            return _compute_sum(operands[0], operands[1], window)
        case OpCode.RANK:
            return _compute_rank(operands[0], window)
        case OpCode.ARGMAX:
            return _compute_argmax(operands[0], window)
        case OpCode.DECAY:
            return _compute_linear_decay(operands[0], window)
        case OpCode.COVARIANCE | OpCode.CORRELATION:
            return _compute_covariance(operands[0], operands[1], window, operation == OpCode.CORRELATION)
        case _:
            result: Float64Array = _UFUNCS[operation](*operands)
            return result


def _shift_rows(values: Float64Array, lag: int) -> Float64Array:
    """Return `values` delayed by `lag` rows. Rows before the first repeat the first."""
    if lag == 0:
        return values
    return np.concatenate([values[:1].repeat(lag), values])[: len(values)]


def _iterate_lags(values: Float64Array, window: int) -> Iterator[Float64Array]:
    """Yield `values` delayed by 0, 1, ... `window - 1` rows."""
    padded = np.concatenate([values[:1].repeat(window), values])
    for lag in range(window):
        yield padded[window - lag : window - lag + len(values)]


def _compute_sum(partial_sums: Float64Array, values: Float64Array, window: int) -> Float64Array:
    """Add the partial sums, then the remaining rows. The order is the kernel's, so the rounding is too."""
    part_count = min(PARTIAL_SUM_COUNT, window)
    part_length = window // part_count
    total = partial_sums
    for part_index in range(1, part_count):
        total = total + _shift_rows(partial_sums, part_index * part_length)
    for lag in range(part_count * part_length, window):
        total = total + _shift_rows(values, lag)
    return total


def _compute_rank(values: Float64Array, window: int) -> Float64Array:
    tolerance = abs(values) * RELATIVE_TOLERANCE + ABSOLUTE_TOLERANCE
    # Each smaller row adds 2, and each tied row, the current one included, adds 1.
    doubled_rank = np.ones_like(values)
    for lagged in _iterate_lags(values, window):
        doubled_rank += lagged < values - tolerance
        doubled_rank += lagged < values + tolerance
    return doubled_rank * (0.5 / window)


def _compute_argmax(values: Float64Array, window: int) -> Float64Array:
    maximum = values
    index = np.full_like(values, window)
    for lag, lagged in enumerate(_iterate_lags(values, window)):
        is_larger = lagged > maximum
        maximum = np.where(is_larger, lagged, maximum)
        index[is_larger] = window - lag
    return index


def _compute_linear_decay(values: Float64Array, window: int) -> Float64Array:
    total = np.zeros_like(values)
    for lag, lagged in enumerate(_iterate_lags(values, window)):
        total += lagged * (window - lag)
    return total * (2 / (window * (window + 1)))


def _compute_covariance(x: Float64Array, y: Float64Array, window: int, is_normalized: bool) -> Float64Array:
    """Return the sample covariance, or the correlation if `is_normalized`. It is 0 where `x` or `y` is constant."""
    sum_x, sum_y, sum_xx, sum_yy, sum_xy = np.zeros((5, len(x)))
    for lagged_x, lagged_y in zip(_iterate_lags(x, window), _iterate_lags(y, window), strict=True):
        delta_x = lagged_x - x
        delta_y = lagged_y - y
        sum_x += delta_x
        sum_y += delta_y
        sum_xx += delta_x * delta_x
        sum_yy += delta_y * delta_y
        sum_xy += delta_x * delta_y
    sum_xx -= sum_x * sum_x / window
    sum_yy -= sum_y * sum_y / window
    sum_xy -= sum_x * sum_y / window
    if is_normalized:
        result = sum_xy / np.sqrt(sum_xx * sum_yy) + ROUNDING_OFFSET - ROUNDING_OFFSET
    else:
        result = sum_xy / (window - 1)
    has_variance = (sum_xx > (x * RELATIVE_TOLERANCE) ** 2) & (sum_yy > (y * RELATIVE_TOLERANCE) ** 2)
    return np.where(has_variance, result, 0.0)
