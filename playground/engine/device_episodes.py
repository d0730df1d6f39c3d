"""A batch of episodes whose state is held in torch tensors. It runs the same kernels as `EpisodeBatch`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from playground.engine.actions import OrderArrays
from playground.engine.episodes import EMPTY_FILL_LOG, EpisodeBatch
from playground.engine.kernels import step_orders
from playground.engine.market_arrays import MarketArrays
from playground.scenario import TradingScenario
from tradeground_base.array_types import Float64Array
from tradeground_base.tensor_kernel import KernelArray, bind_tensor_kernel, resolve_kernel_device

# By scenario, and then by device and `has_stops`.
_device_markets: WeakKeyDictionary[TradingScenario, dict[tuple[torch.device, bool], MarketArrays]] = WeakKeyDictionary()


class DeviceEpisodeBatch:
    """A copy of `episodes` on `device`. `has_stops=False` omits the checks and arrays that orders with stops need.

    All batches of a scenario share one copy of its market per device.
    """

    def __init__(self, episodes: EpisodeBatch, device: Any, has_stops: bool = True) -> None:
        self.device = resolve_kernel_device(device)
        self.scenario = episodes.scenario
        self.accounts = KernelArray.from_numpy(episodes.accounts, self.device, is_batched=True)
        self.positions = KernelArray.from_numpy(episodes.positions, self.device, is_batched=True)
        self._has_stops = has_stops
        market_arrays, self._params = self.scenario.get_kernel_inputs(has_stops)
        markets = _device_markets.setdefault(self.scenario, {})
        key = (self.device, has_stops)
        if key not in markets:
            markets[key] = MarketArrays._make(KernelArray.from_numpy(array, self.device) for array in market_arrays)
        self._market_arrays = markets[key]
        self._empty_fill_log = KernelArray.from_numpy(EMPTY_FILL_LOG, self.device)
        self._step_kernel: Callable[[Tensor], None] | None = None

    def __len__(self) -> int:
        return len(self.accounts.tensor)

    @property
    def kernel_arguments(self) -> tuple[Any, ...]:
        """The first arguments of the step kernels."""
        return self._market_arrays, self._params, self.accounts, self.positions, self._empty_fill_log

    @property
    def bars(self) -> Tensor:
        return self.accounts.get_field("bar")

    @property
    def equity(self) -> Tensor:
        return self.accounts.get_field("equity")

    def load_episodes(self, episodes: EpisodeBatch) -> None:
        """Overwrite the state with that of `episodes`, which has the same scenario and length."""
        for array, records in ((self.accounts, episodes.accounts), (self.positions, episodes.positions)):
            array.tensor.copy_(KernelArray.from_numpy(records, torch.device("cpu")).tensor)

    def step(self, orders: OrderArrays) -> Tensor:
        """Like `EpisodeBatch.step`. The fields of `orders` are NumPy arrays, or tensors, which avoid a host copy."""
        shape = (len(self), self.scenario.asset_count)
        orders.validate_shape(shape)
        if not self._has_stops and orders.has_stops:
            raise ValueError("The orders have stops, but the batch was created with has_stops=False.")
        rewards = torch.empty(len(self), dtype=torch.float64, device=self.device)
        if not len(self):
            return rewards
        if self._step_kernel is None:
            holds = OrderArrays.create_holds(*shape)
            self._order_buffers = [KernelArray.from_numpy(array, self.device, is_batched=True) for array in holds]
            arguments = (*self.kernel_arguments, *self._order_buffers, KernelArray(rewards, is_batched=True))
            self._step_kernel = bind_tensor_kernel(step_orders, arguments)
        order_arrays: list[np.ndarray] = [orders.kinds, orders.amounts, orders.stops]
        for buffer, values in zip(self._order_buffers, order_arrays, strict=True):
            if len(values):
                buffer.tensor.copy_(torch.as_tensor(values), non_blocking=True)
            else:
                buffer.tensor.zero_()
        self._step_kernel(rewards)
        return rewards

    def fork(self, episodes: Tensor | np.ndarray | list[int]) -> Self:
        """Return independent copies of the episodes at these indices, which may repeat. The market is shared."""
        rows = torch.as_tensor(episodes, dtype=torch.int64, device=self.device)
        clone = copy.copy(self)
        clone.accounts = KernelArray(self.accounts.tensor[rows], True, self.accounts.record_dtype)
        clone.positions = KernelArray(self.positions.tensor[rows], True, self.positions.record_dtype)
        clone._step_kernel = None
        return clone


def run_steps_on_device(episodes: EpisodeBatch, orders_by_step: Sequence[OrderArrays], device: Any) -> Float64Array:
    """Copy the state of `episodes` to `device`, run every step there, and copy the final state back."""
    device_episodes = DeviceEpisodeBatch(episodes, device)
    rewards = torch.stack([device_episodes.step(orders) for orders in orders_by_step], dim=1)  # (episodes, steps)
    episodes.accounts[:] = device_episodes.accounts.to_numpy()
    episodes.positions[:] = device_episodes.positions.to_numpy()
    return rewards.cpu().numpy()
