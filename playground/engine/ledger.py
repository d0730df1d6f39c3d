"""The ledger: order constraints, settlement of quotes, lot sizes and minimum order values.

The functions use only arithmetic and `where`, and are safe to evaluate on both branches, so the same source runs on
Python scalars, in numba and on torch tensors.
"""

from typing import NamedTuple

from playground.engine.actions import BUY, SELL, TARGET
from tradeground_base.jit import NumberOrArray, jitable, select_where

# A balance below this fraction of its previous size is a rounding error, and is set to 0.
ROUNDING_TOLERANCE = 1e-12


class OrderConstraint(NamedTuple):
    """An order as a linear equation: `unit_weight * units bought + cash_weight * cash spent = residual`.

    Every order kind has this form, so a venue can size any order against its own prices, including costs.
    """

    residual: NumberOrArray
    unit_weight: NumberOrArray
    cash_weight: NumberOrArray


class OrderQuote(NamedTuple):
    quantity: NumberOrArray
    """Units bought; negative for a sale."""
    value: NumberOrArray
    """`quantity` times the average fill price."""
    fee: NumberOrArray
    gas: NumberOrArray
    is_fully_filled: NumberOrArray
    """False if the venue has too little liquidity to satisfy the constraint."""


@jitable
def build_order_constraint(
    kind: NumberOrArray,
    amount: NumberOrArray,
    cash: NumberOrArray,
    units: NumberOrArray,
    price: NumberOrArray,
    other_value: NumberOrArray,
) -> OrderConstraint:
    """Build the constraint of an order. `other_value` is the value held in other assets. Targets hold after costs."""
    is_target = kind == TARGET
    spends_cash = (kind == BUY) & (units >= 0) & (cash > 0)
    reduces_position = ((kind == BUY) & (units < 0)) | ((kind == SELL) & (units > 0))
    target_residual = amount * (cash + other_value) - (1 - amount) * units * price
    trade_residual = select_where(spends_cash, amount * cash, select_where(reduces_position, -amount * units, 0.0))
    return OrderConstraint(
        select_where(is_target, target_residual, trade_residual),
        select_where(is_target, (1 - amount) * price, select_where(spends_cash, 0.0, 1.0)),
        select_where(is_target, amount, select_where(spends_cash, 1.0, 0.0)),
    )


@jitable
def settle_quote(
    cash: NumberOrArray, units: NumberOrArray, quote: OrderQuote, on_margin: bool
) -> tuple[NumberOrArray, NumberOrArray, NumberOrArray]:
    """Return the new cash and units, and whether `quote` filled. Unless `on_margin`, cash cannot become negative."""
    new_cash = cash - quote.value - quote.fee - quote.gas
    new_cash = select_where(abs(new_cash) <= ROUNDING_TOLERANCE * abs(quote.value + quote.gas), 0.0, new_cash)
    new_units = units + quote.quantity
    new_units = select_where(abs(new_units) <= ROUNDING_TOLERANCE * abs(units), 0.0, new_units)
    filled = (abs(quote.quantity) > ROUNDING_TOLERANCE * abs(units)) & ((new_cash >= 0) | on_margin)
    return select_where(filled, new_cash, cash), select_where(filled, new_units, units), filled


_LOT_TOLERANCE = 1e-9


@jitable
def closes_position(quantity: NumberOrArray, units: NumberOrArray) -> NumberOrArray:
    """Return whether `quantity` closes the position, which exempts it from the lot size and the minimum value."""
    return abs(units + quantity) <= _LOT_TOLERANCE * abs(units)


@jitable
def round_to_lots(quantity: NumberOrArray, units: NumberOrArray, lot_size: float) -> NumberOrArray:
    """Return `quantity` rounded toward zero to a multiple of `lot_size`, which must be positive."""
    size = (abs(quantity) / lot_size + _LOT_TOLERANCE) // 1.0 * lot_size
    size = select_where(size > abs(quantity), abs(quantity), size)
    return select_where(closes_position(quantity, units), quantity, select_where(quantity < 0, -size, size))


@jitable
def is_below_minimum(
    quantity: NumberOrArray, value: NumberOrArray, units: NumberOrArray, min_order_value: float
) -> NumberOrArray:
    return abs(value) < select_where(closes_position(quantity, units), 0.0, min_order_value * (1 - _LOT_TOLERANCE))
