"""Compile formulas to one list of steps, and run it on chunks of rows whose intermediate results fit in the cache."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finrl_baseline.alphas.kernels import MOMENT_COUNT, STEP_DTYPE, OpCode, execute_steps
from finrl_baseline.alphas.numpy_evaluator import evaluate_steps
from finrl_baseline.alphas.operators import ProgramStep, SymbolicSeries
from tradeground_base.array_types import Float64Array
from tradeground_base.jit import KernelCompilationError, allocate_aligned_zeros, bind_kernel
from tradeground_base.simd import FLOAT64_WIDTH

CHUNK_ROWS = 2048

_ChunkStage = Callable[[int], object]
"""Runs some steps on the chunk that starts at the given row."""


class AlphaProgram:
    def __init__(self, outputs: Sequence[SymbolicSeries]) -> None:
        output_steps = [ProgramStep(OpCode.OUTPUT, (output,), immediate=index) for index, output in enumerate(outputs)]
        self._steps = _sort_topologically(output_steps)
        self._output_count = len(outputs)
        self._history_rows = _count_history_rows(self._steps)
        self._slots = _allocate_slots(self._steps)
        # A step starts on a vector boundary, so it may read up to `FLOAT64_WIDTH` more rows. No output depends on them.
        self._padding_rows = FLOAT64_WIDTH - _align_first_row(max(self._history_rows.values()))
        self._scratch_slot = max(self._slots.values()) + 1
        self._slot_size = self._padding_rows + CHUNK_ROWS

    def compute_outputs(
        self, columns: Sequence[Float64Array], max_magnitude: float = np.inf, dtype: type = np.float64
    ) -> NDArray[Any]:
        """Return the outputs, clipped to ±`max_magnitude`, with shape (outputs, rows + 1).

        Index i depends on the first i rows of `columns`, and index 0 is 0. A column is padded with its first row.
        """
        out: NDArray[Any] = np.zeros((self._output_count, len(columns[0]) + 1), dtype)
        # Floating-point errors occur in rows and branches that no output uses.
        with np.errstate(all="ignore"):
            try:
                self._run_compiled_steps(columns, max_magnitude, out)
            except KernelCompilationError as error:
                warnings.warn(f"The alphas fall back to NumPy. {error}", RuntimeWarning, stacklevel=2)
                evaluate_steps(self._steps, columns, max_magnitude, out)
        return out

    def _run_compiled_steps(self, columns: Sequence[Float64Array], max_magnitude: float, out: NDArray[Any]) -> None:
        memory = allocate_aligned_zeros((self._scratch_slot + 1) * self._slot_size)
        block_sums = allocate_aligned_zeros(MOMENT_COUNT * self._slot_size)
        fixed_arguments = (memory, block_sums, CHUNK_ROWS, max_magnitude, out)
        run_steps = bind_kernel(execute_steps, (), like=(np.empty(0, STEP_DTYPE), *fixed_arguments, 0))
        stages: list[_ChunkStage] = []
        for is_compiled, steps in groupby(self._steps, lambda step: isinstance(step.operation, OpCode)):
            if is_compiled:
                records = np.array([self._encode_step(step) for step in steps], STEP_DTYPE)
                stages.append(partial(run_steps, records, *fixed_arguments))
            else:
                stages += [self._build_numpy_stage(step, columns, memory) for step in steps]
        for chunk_start in range(0, len(columns[0]), CHUNK_ROWS):
            for stage in stages:
                stage(chunk_start)

    def _build_numpy_stage(
        self, step: ProgramStep, columns: Sequence[Float64Array], memory: Float64Array
    ) -> _ChunkStage:
        """Return the stage that copies an input, or calls a NumPy function: a log or a table look-up."""
        first_row = -self._history_rows[step]
        operation = step.operation
        offsets = map(self._compute_offset, (SymbolicSeries(step), *step.operands))
        result, *operands = (memory[offset + first_row : offset + CHUNK_ROWS] for offset in offsets)
        if callable(operation):
            return lambda _: operation(*operands, out=result)
        column = columns[int(step.immediate)]
        return lambda chunk_start: _copy_rows(column, chunk_start + first_row, result)

    def _encode_step(self, step: ProgramStep) -> tuple[Any, ...]:
        """Return `step` as a record of `STEP_DTYPE`."""
        operand_offsets = [*map(self._compute_offset, step.operands), 0, 0, 0, 0][:4]
        first_row = _align_first_row(self._history_rows[step])
        result_offset = self._compute_offset(SymbolicSeries(step))
        scratch_offset = self._scratch_slot * self._slot_size + self._padding_rows
        return step.operation, first_row, result_offset, operand_offsets, scratch_offset, step.window, step.immediate

    def _compute_offset(self, series: SymbolicSeries) -> int:
        """Return the offset in `memory` of the chunk's first row of `series`."""
        return self._slots[series.step] * self._slot_size + self._padding_rows - series.lag


def _copy_rows(column: Float64Array, first_row: int, result: Float64Array) -> None:
    """Fill `result` with the rows from `first_row` on. A row outside `column` repeats the nearest one."""
    end_row = first_row + len(result)
    if first_row >= 0 and end_row <= len(column):
        result[:] = column[first_row:end_row]
    else:
        column.take(np.arange(first_row, end_row), mode="clip", out=result)


def _sort_topologically(outputs: Sequence[ProgramStep]) -> list[ProgramStep]:
    """Return each step once, in depth-first postorder."""
    steps: dict[ProgramStep, None] = {}

    def visit_step(step: ProgramStep) -> None:
        if step not in steps:
            for operand in step.operands:
                visit_step(operand.step)
            steps[step] = None

    for output in outputs:
        visit_step(output)
    return list(steps)


def _count_history_rows(steps: Sequence[ProgramStep]) -> Counter[ProgramStep]:
    """Return, for each step, the number of its rows before a chunk's first row that later steps read."""
    history_rows = Counter[ProgramStep]()
    for step in reversed(steps):
        for operand in step.operands:
            required_rows = history_rows[step] + step.window - 1 + operand.lag
            history_rows[operand.step] = max(history_rows[operand.step], required_rows)
    return history_rows


def _allocate_slots(steps: Sequence[ProgramStep]) -> dict[ProgramStep, int]:
    """Assign each result a memory slot. The most recently freed slot, which is probably cached, is reused first."""
    last_readers = {operand.step: step for step in steps for operand in step.operands}
    slots: dict[ProgramStep, int] = {}
    free_slots: list[int] = []
    new_slots = count()
    for step in steps:
        slots[step] = free_slots.pop() if free_slots else next(new_slots)
        for used_step in dict.fromkeys([step, *(operand.step for operand in step.operands)]):
            if last_readers.get(used_step, used_step) is step:
                free_slots.append(slots[used_step])
    return slots


def _align_first_row(history_rows: int) -> int:
    """Return -`history_rows`, rounded down to a multiple of `FLOAT64_WIDTH`."""
    return -history_rows // FLOAT64_WIDTH * FLOAT64_WIDTH
