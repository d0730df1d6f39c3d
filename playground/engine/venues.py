"""Quote models, which solve an order's constraint against a venue's prices. A fill never moves later prices."""

import math
from typing import Any

import numpy as np

from playground.engine.ledger import OrderConstraint, OrderQuote
from playground.engine.market_arrays import KernelParams, MarketArrays
from playground.engine.venue_specs import BOOK_MODEL, POOL_MODEL
from tradeground_base.jit import NumberOrArray, jitable, select_where


@jitable
def quote_order(
    constraint: OrderConstraint, market_arrays: MarketArrays, params: KernelParams, bar: int, asset: int
) -> OrderQuote:
    if params.quote_model == BOOK_MODEL:
        book = market_arrays.book[bar, asset]
        return quote_book(constraint, book[0], book[1], book[2], book[3], params.slippage, params.fee)
    price = market_arrays.open[bar, asset]
    if params.quote_model == POOL_MODEL:
        # Arbitrage keeps a pool at the market price, so the recorded reserves determine only its depth.
        base_reserve = market_arrays.pool_depth[bar, asset] / math.sqrt(price)
        return quote_pool(constraint, base_reserve, base_reserve * price, params.fee, params.gas)
    return quote_bar(
        constraint, price, compute_capacity(market_arrays.volume[bar, asset], params), params.slippage, params.fee
    )


@jitable
def compute_capacity(volume: NumberOrArray, params: KernelParams) -> NumberOrArray:
    """Return the maximum quantity of one order. An unknown (NaN) volume sets no limit."""
    return np.fmin(volume * params.volume_cap, np.inf)


@jitable
def quote_bar(
    constraint: OrderConstraint, price: NumberOrArray, capacity: NumberOrArray, slippage: float, fee: float
) -> OrderQuote:
    """Quote a bar as an order book with one level per side, at `price`."""
    return quote_book(constraint, (price,), (capacity,), (price,), (capacity,), slippage, fee)


@jitable
def quote_book(
    constraint: OrderConstraint,
    bid_prices: Any,
    bid_sizes: Any,
    ask_prices: Any,
    ask_sizes: Any,
    slippage: float,
    fee: float,
) -> OrderQuote:
    """Consume levels, best first, until the constraint is satisfied or the book is exhausted."""
    is_buy = constraint.residual > 0
    side = select_where(is_buy, 1.0, -1.0)
    residual = abs(constraint.residual)
    quantity = 0.0
    value = 0.0
    for level in range(len(ask_prices)):
        price = select_where(is_buy, ask_prices[level], bid_prices[level]) * (1 + side * slippage)
        size = select_where(is_buy, ask_sizes[level], bid_sizes[level])
        slope = constraint.unit_weight + constraint.cash_weight * price * (
            1 + side * fee
        )  # residual removed per unit traded
        requested_size = select_where(slope > 0, residual / select_where(slope > 0, slope, 1.0), 0.0)
        filled_size = select_where(requested_size <= size, requested_size, size)
        residual = select_where(requested_size <= size, 0.0, residual - filled_size * slope)
        quantity = quantity + filled_size
        value = value + filled_size * price
    return OrderQuote(side * quantity, side * value, fee * value, 0.0, residual == 0)


@jitable
def quote_pool(
    constraint: OrderConstraint, base_reserve: float, cash_reserve: float, fee: float, gas: float
) -> OrderQuote:
    """Quote a swap in a constant-product pool, which keeps the fraction `fee` of the input amount."""
    net_fraction = 1 - fee
    cash_weight = constraint.cash_weight
    unit_weight = constraint.unit_weight
    if base_reserve <= 0 or 0 <= constraint.residual <= cash_weight * gas:
        return OrderQuote(0.0, 0.0, 0.0, 0.0, constraint.residual == 0)
    # Substituting the pool's invariant makes the constraint quadratic in the quantity. Each root is written in the
    # form that avoids cancellation.
    residual = abs(constraint.residual - cash_weight * gas)
    base_term = unit_weight * base_reserve
    if constraint.residual > 0:
        cash_term = cash_weight * cash_reserve / net_fraction
        linear_term = base_term + cash_term + residual
        discriminant = (base_term - residual) ** 2 + cash_term * (linear_term + base_term + residual)
        units_bought = 2 * residual * base_reserve / (linear_term + math.sqrt(discriminant))
        if cash_weight == 0:  # the order fixes the quantity, which the invariant prices directly
            value = cash_reserve * residual / (base_reserve - residual)
            fee_paid = fee / net_fraction * cash_reserve * residual / (base_reserve - residual)
            return OrderQuote(residual, value, fee_paid, gas, True)
        cash_paid = (residual - unit_weight * units_bought) / cash_weight
        return OrderQuote(units_bought, net_fraction * cash_paid, fee * cash_paid, gas, True)
    linear_term = base_term + net_fraction * (cash_weight * cash_reserve - residual)
    discriminant = linear_term**2 + 4 * unit_weight * net_fraction * residual * base_reserve
    units_sold = 2 * residual * base_reserve / (linear_term + math.sqrt(discriminant))
    gross_proceeds = cash_reserve * units_sold / (base_reserve + units_sold)
    net_proceeds = cash_reserve * net_fraction * units_sold / (base_reserve + net_fraction * units_sold)
    return OrderQuote(-units_sold, -gross_proceeds, gross_proceeds - net_proceeds, gas, True)
