"""The cache-aligned SIMD implementation of `BarStepper`. Callers use only `create_bar_stepper`."""

import warnings

import numpy as np
from numpy.typing import NDArray

from playground.engine.batch_step import BarStepper, BatchState, NumpyBarStepper, quote_batch, settle_batch
from playground.engine.ledger import OrderQuote
from playground.engine.market_arrays import KernelParams
from playground.engine.state import RecordArray
from tradeground_base.array_types import Float32Array, Float64Array, IndexArray
from tradeground_base.jit import (
    CACHE_LINE_BYTES,
    KernelCompilationError,
    allocate_aligned_zeros,
    bind_kernel,
    jit_kernel,
    prefetch_element,
)

_BLOCK_SIZE = 256  # episodes per block, sized for the L1 cache
# Each column is padded by one cache line, so that one episode's values map to different cache sets.
_COLUMN_PADDING = CACHE_LINE_BYTES // 8
_BLOCK_BUFFER_DTYPE = np.dtype(
    [
        (name, "f8", _BLOCK_SIZE + _COLUMN_PADDING)
        for name in ("open", "close", "capacity", "target", *OrderQuote._fields)
    ]
    + [("exposure", "f4", _BLOCK_SIZE)]
)


def create_bar_stepper(
    prices: Float64Array, features: Float32Array, targets: Float64Array, params: KernelParams, episode_count: int
) -> BarStepper:
    """Return the SIMD stepper, or the NumPy stepper if the kernel does not compile.

    Both tables are indexed by the bar of a decision. `prices`, shape (bars, 3), holds the open, the close that ends
    the step, and the capacity. `features`, shape (bars, features), holds the features of the next observation.
    """
    try:
        return SimdBarStepper(prices, features, targets, params, episode_count)
    except KernelCompilationError as error:
        warnings.warn(f"The vector environment falls back to NumPy. {error}", RuntimeWarning, stacklevel=2)
        return NumpyBarStepper(prices, features, targets, params)


class SimdBarStepper:
    """A `BarStepper` whose arrays are laid out for the CPU's caches and SIMD units."""

    def __init__(
        self,
        prices: Float64Array,
        features: Float32Array,
        targets: Float64Array,
        params: KernelParams,
        episode_count: int,
    ) -> None:
        self._episode_count = episode_count
        self._bars_per_step = params.decide_every
        # A row of features is one nested record, which copies much faster than element by element.
        features_field = ("features", [("values", "f4", features.shape[1:])])
        row_dtype = np.dtype([("open", "f8"), ("close", "f8"), ("capacity", "f8"), features_field])
        table = _allocate_aligned_records(len(prices), row_dtype)
        table["open"], table["close"], table["capacity"] = prices.T
        table["features"]["values"] = features
        column_dtype = np.dtype([("field", "f8", episode_count + _COLUMN_PADDING)])
        # Shape (4, padded episodes), in the order of the fields of `BatchState`.
        self._state = _allocate_aligned_records(4, column_dtype).view("f8").reshape(4, -1)
        self._first_rows = np.empty(2 * episode_count, np.uint64)
        fixed_arguments = (
            table,
            targets,
            (params.slippage, params.fee),
            self._state,
            self._first_rows,
            _allocate_aligned_records(1, _BLOCK_BUFFER_DTYPE),
            np.empty(0, [features_field, ("exposure", "f4")]),
        )
        example_arguments = (0, np.empty(0, np.int64), np.empty((0, 0), np.float32), np.empty(0))
        self._step_kernel = bind_kernel(_step_bars, fixed_arguments, example_arguments)

    def reset(self, state: BatchState, bars: IndexArray) -> None:
        self._state[:, : self._episode_count] = state
        self._elapsed_bars = 0
        self._first_rows[:] = np.append(bars, bars + self._bars_per_step)

    def step(self, action_indices: IndexArray, observations: Float32Array, rewards: Float64Array) -> bool:
        if not self._step_kernel(self._elapsed_bars, action_indices, observations, rewards):
            return False
        self._elapsed_bars += self._bars_per_step
        return True


def _allocate_aligned_records(record_count: int, dtype: np.dtype) -> RecordArray:
    """Return zeroed records of `dtype`, padded so that each begins at a cache line boundary."""
    padded_size = -(-dtype.itemsize // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
    names = dtype.names or ()
    padded_dtype = np.dtype({"names": names, "formats": [dtype[name] for name in names], "itemsize": padded_size})
    return allocate_aligned_zeros(record_count, padded_dtype)


@jit_kernel
def _step_bars(
    table: RecordArray,
    targets: Float64Array,
    costs: tuple[float, float],
    state: Float64Array,
    first_rows: NDArray[np.uint64],
    block_buffers: RecordArray,
    observation_prototype: RecordArray,
    elapsed_bars: int,
    action_indices: IndexArray,
    observations: Float32Array,
    rewards: Float64Array,
) -> bool:
    """Step all episodes, one block at a time.

    `costs` is (slippage, fee). `first_rows`, of shape (2 * episodes,), holds each episode's row of `table` at step 0,
    then its row at step 1. `observation_prototype` is empty, and supplies the record type of one observation.
    """
    max_action_index = np.uint64(0)
    for i in range(len(action_indices)):
        max_action_index = max(max_action_index, np.uint64(action_indices[i]))
    if max_action_index >= np.uint64(len(targets)):
        return False
    rows = table[elapsed_bars:]
    buffer = block_buffers[0]
    observation_records = observations.reshape(-1).view(observation_prototype.dtype)
    for block_start in range(0, len(action_indices), _BLOCK_SIZE):
        block = slice(block_start, block_start + _BLOCK_SIZE)
        row_indices = first_rows[block_start:]
        block_actions = action_indices[block]
        block_observations = observation_records[block]
        block_rewards = rewards[block]
        cash = state[0][block]
        units = state[1][block]
        reached_targets = state[2][block]
        equity = state[3][block]
        block_size = len(block_actions)
        # Gathers have their own loops, so that the arithmetic vectorizes. The arithmetic is split into two loops,
        # because the CPU pipelines the iterations of a short loop better.
        for i in range(block_size):
            row = rows[row_indices[i]]
            buffer.open[i] = row.open
            buffer.close[i] = row.close
            buffer.capacity[i] = row.capacity
            buffer.target[i] = targets[np.uint64(block_actions[i])]
        for i in range(block_size):
            old_state = BatchState(cash[i], units[i], reached_targets[i], equity[i])
            book_side = ((buffer.open[i],), (buffer.capacity[i],))
            quote = quote_batch(old_state, buffer.target[i], buffer.open[i], book_side + book_side, costs[0], costs[1])
            buffer.quantity[i], buffer.value[i], buffer.fee[i], _, buffer.is_fully_filled[i] = quote
        for i in range(block_size):
            old_state = BatchState(cash[i], units[i], reached_targets[i], equity[i])
            quote = OrderQuote(buffer.quantity[i], buffer.value[i], buffer.fee[i], 0.0, buffer.is_fully_filled[i])
            new_state, reward, exposure = settle_batch(old_state, buffer.target[i], quote, buffer.close[i])
            block_rewards[i] = reward
            buffer.exposure[i] = exposure
            cash[i], units[i], reached_targets[i], equity[i] = new_state
        for i in range(block_size):
            prefetch_element(rows, row_indices[block_size + i])
            block_observations[i].features = rows[row_indices[i]].features
            block_observations[i].exposure = buffer.exposure[i]
    return True
