"""Symbolic series, and the operators in which the alphas are written. Operators have the paper's names, or NumPy's.

An operator computes nothing: it adds steps to an expression graph. Each rolling window is evaluated independently of
the previous one, so a series can be split into chunks, and rounding errors do not accumulate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import mul

import numpy as np

from finrl_baseline.alphas.kernels import PARTIAL_SUM_COUNT, RANK_WINDOW, OpCode
from tradeground_base.array_types import Float64Array

ElementwiseFunction = Callable[..., Float64Array]
"""Takes its operands and an optional `out`, like a NumPy ufunc."""


@dataclass(frozen=True, eq=False)
class ProgramStep:
    operation: OpCode | ElementwiseFunction | None
    """None for an input."""
    operands: tuple["SymbolicSeries", ...] = ()
    window: int = 1
    """The length of the rolling window over the operands."""
    immediate: float = 0.0
    """A constant's value, the length of a partial sum, or the index of an input or an output."""


@dataclass(frozen=True)
class SymbolicSeries:
    """A step's result, delayed by `lag` rows. A comparison evaluates to 1 or 0."""

    step: ProgramStep
    lag: int = 0

    def __add__(self, other: "Operand") -> "SymbolicSeries":
        return apply_operation(OpCode.ADD, self, other)

    def __sub__(self, other: "Operand") -> "SymbolicSeries":
        return apply_operation(OpCode.SUBTRACT, self, other)

    def __rsub__(self, other: float) -> "SymbolicSeries":
        return apply_operation(OpCode.SUBTRACT, other, self)

    def __mul__(self, other: "Operand") -> "SymbolicSeries":
        return apply_operation(OpCode.MULTIPLY, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: "Operand") -> "SymbolicSeries":
        return apply_operation(OpCode.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> "SymbolicSeries":
        return apply_operation(OpCode.DIVIDE, other, self)

    def __neg__(self) -> "SymbolicSeries":
        return self * -1

    def __pow__(self, exponent: int) -> "SymbolicSeries":
        """Raise to a positive integer power, by repeated squaring."""
        if exponent == 1:
            return self
        even_power = (self * self) ** (exponent // 2)
        return even_power * self if exponent % 2 else even_power

    def __lt__(self, other: "Operand") -> "SymbolicSeries":
        return select_less(self, other, 1, 0)

    def __gt__(self, other: "Operand") -> "SymbolicSeries":
        return select_less(other, self, 1, 0)

    def __le__(self, other: "Operand") -> "SymbolicSeries":
        return select_less(other, self, 0, 1)

    def __ge__(self, other: "Operand") -> "SymbolicSeries":
        return select_less(self, other, 0, 1)

    def __or__(self, other: "SymbolicSeries") -> "SymbolicSeries":
        return select_less(self, other, other, self)


Operand = SymbolicSeries | float


@cache
def apply_operation(
    operation: OpCode | ElementwiseFunction | None, *operands: Operand, window: int = 1, immediate: float = 0.0
) -> SymbolicSeries:
    """Equal calls return the same step, which eliminates common subexpressions."""
    series = (
        operand if isinstance(operand, SymbolicSeries) else apply_operation(OpCode.CONSTANT, immediate=operand)
        for operand in operands
    )
    return SymbolicSeries(ProgramStep(operation, tuple(series), window, immediate))


def create_input(index: int) -> SymbolicSeries:
    """Return the program's input column at `index`."""
    return apply_operation(None, immediate=index)


def select_less(left: Operand, right: Operand, if_true: Operand, if_false: Operand) -> SymbolicSeries:
    return apply_operation(OpCode.SELECT_LESS, left, right, if_true, if_false)


def absolute(x: SymbolicSeries) -> SymbolicSeries:
    return maximum(x, -x)


def sign(x: SymbolicSeries) -> SymbolicSeries:
    return select_less(x, 0, -1, x > 0)


def sqrt(x: SymbolicSeries) -> SymbolicSeries:
    return apply_operation(OpCode.SQRT, x)


def power(x: SymbolicSeries, y: SymbolicSeries) -> SymbolicSeries:
    """Return `x` to the power of `y`. Both are ranks, which have few values, so the result is read from a table."""
    if not x.step.operation == y.step.operation == OpCode.RANK:
        raise ValueError(f"x and y must be ranks (got {x.step.operation!r} and {y.step.operation!r}).")
    bases, exponents = (np.arange(2 * window + 1) * (0.5 / window) for window in (x.step.window, y.step.window))
    table = np.power.outer(bases, exponents).ravel()

    def look_up_powers(indices: Float64Array, out: Float64Array | None = None) -> Float64Array:
        return table.take(indices.astype(np.intp), mode="clip", out=out)

    # The offset of 0.5 turns the truncation to an integer into rounding.
    return apply_operation(look_up_powers, x * (2 * x.step.window * len(exponents)) + y * (2 * y.step.window) + 0.5)


def log(x: SymbolicSeries) -> SymbolicSeries:
    """Return the logarithm, clamped to stay finite for a volume of 0."""
    return apply_operation(np.log, maximum(x, 1e-300))


def maximum(x: SymbolicSeries, y: Operand) -> SymbolicSeries:
    return select_less(x, y, y, x)


def minimum(x: SymbolicSeries, y: SymbolicSeries) -> SymbolicSeries:
    return select_less(y, x, y, x)


def where(condition: SymbolicSeries, if_true: Operand, if_false: Operand) -> SymbolicSeries:
    return select_less(0, condition, if_true, if_false)


def ratio(numerator: SymbolicSeries, denominator: SymbolicSeries) -> SymbolicSeries:
    """Return the quotient, or 0 where `denominator` is 0."""
    return apply_operation(OpCode.RATIO, numerator, denominator)


def less(x: SymbolicSeries, y: SymbolicSeries) -> SymbolicSeries:
    """Return 1 where `x` < `y`, else 0."""
    return x < y


def delay(x: SymbolicSeries, lag: int) -> SymbolicSeries:
    return SymbolicSeries(x.step, x.lag + lag)


def delta(x: SymbolicSeries, lag: int) -> SymbolicSeries:
    return x - delay(x, lag)


def ts_sum(x: SymbolicSeries, window: int) -> SymbolicSeries:
    """Sum recursively over four partial sums and a remainder, so that a window of 250 rows takes four passes."""
    part_length = max(window // PARTIAL_SUM_COUNT, 1)
    partial_sums = ts_sum(x, part_length) if part_length > 1 else x
    return apply_operation(OpCode.SUM, partial_sums, x, window=window, immediate=part_length)


def ts_mean(x: SymbolicSeries, window: int) -> SymbolicSeries:
    return ts_sum(x, window) / window


def product(x: SymbolicSeries, window: int) -> SymbolicSeries:
    return _reduce_window(mul, x, window)


def ts_min(x: SymbolicSeries, window: int) -> SymbolicSeries:
    return _reduce_window(minimum, x, window)


def ts_max(x: SymbolicSeries, window: int) -> SymbolicSeries:
    return _reduce_window(maximum, x, window)


def ts_argmax(x: SymbolicSeries, window: int) -> SymbolicSeries:
    """Return the maximum's index, from 1 (the oldest row) to `window`. A tie goes to the newest row."""
    return apply_operation(OpCode.ARGMAX, x, window=window)


def ts_argmin(x: SymbolicSeries, window: int) -> SymbolicSeries:
    return ts_argmax(-x, window)


def ts_rank(x: SymbolicSeries, window: int) -> SymbolicSeries:
    """Return the current row's rank, from 1 / `window` (the lowest) to 1. Ties get their average rank."""
    return apply_operation(OpCode.RANK, x, window=window)


def rank(x: SymbolicSeries) -> SymbolicSeries:
    """Rank within the last `RANK_WINDOW` rows. The paper's rank is cross-sectional."""
    return ts_rank(x, RANK_WINDOW)


def scale(x: SymbolicSeries) -> SymbolicSeries:
    """Divide by the sum of magnitudes over the last `RANK_WINDOW` rows. The paper's sum is cross-sectional."""
    return ratio(x, ts_sum(absolute(x), RANK_WINDOW))


def decay_linear(x: SymbolicSeries, window: int) -> SymbolicSeries:
    """Return the weighted mean, with weights from 1 (the oldest row) to `window`."""
    return apply_operation(OpCode.DECAY, x, window=window)


def covariance(x: SymbolicSeries, y: SymbolicSeries, window: int) -> SymbolicSeries:
    return apply_operation(OpCode.COVARIANCE, x, y, window=window)


def stddev(x: SymbolicSeries, window: int) -> SymbolicSeries:
    return sqrt(covariance(x, x, window))


def correlation(x: SymbolicSeries, y: SymbolicSeries, window: int) -> SymbolicSeries:
    """Return the Pearson correlation, or 0 where either series is constant."""
    return apply_operation(OpCode.CORRELATION, x, y, window=window)


def _reduce_window(
    combine: Callable[[SymbolicSeries, SymbolicSeries], SymbolicSeries], x: SymbolicSeries, window: int
) -> SymbolicSeries:
    """Reduce each rolling window with `combine`, in O(log `window`) steps, by binary doubling."""
    result = x
    covered_rows = 1
    for digit in f"{window:b}"[1:]:
        result = combine(result, delay(result, covered_rows))
        covered_rows *= 2
        if digit == "1":
            result = combine(result, delay(x, covered_rows))
            covered_rows += 1
    return result
