"""Format arrays of numbers as prompt text. Precision is low, because each digit costs a token."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tradeground_base.array_types import Float64Array, IndexArray


class _NumberFormat(NamedTuple):
    scale: int
    template: str
    is_rounded: bool = True
    """Whether the value is rounded to two significant digits before `template` formats it."""


# The keys are the members of `FeatureUnit`, and the formats of prices and positions.
_FORMATS = {
    "change": _NumberFormat(100, "{:+g}%"),
    "share": _NumberFormat(100, "{:g}%"),
    "signed": _NumberFormat(1, "{:+g}"),
    "level": _NumberFormat(1, "{:g}"),
    "multiple": _NumberFormat(1, "{:g}x"),
    "raw": _NumberFormat(1, "{:.7g}", is_rounded=False),
    "percent": _NumberFormat(1, "{:.0f}%", is_rounded=False),
    **{f"decimals_{count}": _NumberFormat(1, f"{{:.{count}f}}", is_rounded=False) for count in (1, 2, 3)},
}
_UNIT_IDS = {unit: index for index, unit in enumerate(_FORMATS)}
_SCALES = np.array([number_format.scale for number_format in _FORMATS.values()], float)
_IS_ROUNDED = np.array([number_format.is_rounded for number_format in _FORMATS.values()])
_TEMPLATES = [number_format.template for number_format in _FORMATS.values()]
_POWERS_OF_TEN = 10.0 ** np.arange(5)
_MAX_DIRECT_VALUES = 400
_MIN_SPARSE_FRACTION = 0.3


def get_unit_ids(units: Iterable[str]) -> IndexArray:
    return np.array([_UNIT_IDS[unit] for unit in units], np.int64)


def format_values(values: Float64Array, unit: str) -> pa.Array:
    """Format `values` in `unit`. NaN becomes null."""
    number_format = _FORMATS[unit]
    if number_format.is_rounded:
        return format_mixed_values(values, get_unit_ids([unit]))
    return format_distinct_values(values.ravel() + 0.0, number_format.template.format)  # no -0.0


def format_mixed_values(values: Float64Array, unit_ids: IndexArray) -> pa.Array:
    """Format `values` in the units `unit_ids`, which broadcast to their shape. The result is flat; NaN becomes null."""
    if values.size > _MAX_DIRECT_VALUES and (is_missing := np.isnan(values)).mean() > _MIN_SPARSE_FRACTION:
        texts = format_mixed_values(values[~is_missing], np.broadcast_to(unit_ids, values.shape)[~is_missing])
        return texts.take(pa.array(np.cumsum(~is_missing) - 1, mask=is_missing.ravel()))
    # Remove floating-point error first, so that equal returns at different price levels give the same text.
    scaled = (values * _SCALES[unit_ids]).round(8)
    decimals = (1 - np.floor(np.log10(np.fmax(np.abs(scaled), 1e-3)))).clip(0, 4)
    factors = _POWERS_OF_TEN[decimals.astype(np.intp)]
    # A complex key holds a value and its unit, so that one pass finds the distinct pairs.
    keys = np.empty(values.shape, complex)
    keys.real = np.where(_IS_ROUNDED[unit_ids], np.rint(scaled * factors) / factors, values) + 0.0  # no -0.0
    keys.imag = unit_ids
    return format_distinct_values(keys.ravel(), _format_key)


@lru_cache(maxsize=65_536)
def _format_key(key: complex) -> str:
    return _TEMPLATES[int(key.imag)].format(key.real)


def format_distinct_values(values: np.ndarray, format_value: Callable[..., str]) -> pa.Array:
    """Format `values` with `format_value`, which a large array calls once per distinct value. NaN becomes null."""
    if len(values) <= _MAX_DIRECT_VALUES:
        # Only NaN differs from itself.
        return pa.array(
            [format_value(value) if value == value else None for value in values.tolist()], pa.large_string()
        )
    codes, distinct_values = pd.factorize(values)
    texts = [*map(format_value, distinct_values.tolist()), None]
    return pa.array(texts, pa.large_string()).take(np.where(codes < 0, len(texts) - 1, codes))


def concat_strings(*parts: str | pa.Array, skip_nulls: bool = False) -> pa.Array:
    """Concatenate `parts` element-wise. A null part makes the element null, unless `skip_nulls` is true."""
    columns = (_create_scalar(part) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*columns, null_handling="replace" if skip_nulls else "emit_null")


def join_strings(texts: pa.Array, group_sizes: np.ndarray, separator: str) -> pa.Array:
    """Join each run of `group_sizes[i]` consecutive `texts`. A null text makes its group null."""
    offsets = np.zeros(len(group_sizes) + 1, np.int64)
    np.cumsum(group_sizes, out=offsets[1:])
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, texts), _create_scalar(separator))


@lru_cache(maxsize=256)
def _create_scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())
