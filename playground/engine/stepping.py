"""Run the steps of an `EpisodeBatch` on the host or on a torch device. torch is imported only for a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from playground.engine.actions import OrderArrays
from playground.engine.episodes import EpisodeBatch
from tradeground_base.array_types import Float64Array


def validate_env_device(device: Any) -> None:
    """Raise a UserError unless `device` is None or a device on which this machine can run the ledger."""
    if device is not None:
        from tradeground_base.tensor_kernel import resolve_kernel_device

        resolve_kernel_device(device)


def run_steps(episodes: EpisodeBatch, orders_by_step: Sequence[OrderArrays], device: Any = None) -> Float64Array:
    """Advance `episodes` by one step per element of `orders_by_step`. Return the rewards, shape (episodes, steps)."""
    if device is None:
        return np.column_stack([episodes.step(orders) for orders in orders_by_step])
    from playground.engine.device_episodes import run_steps_on_device

    return run_steps_on_device(episodes, orders_by_step, device)
