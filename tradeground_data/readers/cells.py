"""Parse table cells independently of their file: complex Arrow types, and numbers such as 1.234,5 or $15.2K."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tradeground_base.array_types import Float64Array
from tradeground_data.readers.config import ParseConfig


class InvalidCellError(Exception):
    """The cell at `index` is invalid. `problem` is the text that follows the cell's value in the error message."""

    def __init__(self, index: int, problem: str) -> None:
        self.index = index
        self.problem = problem


def raise_if_invalid_cells(is_invalid: Any, problem: str) -> None:
    """Raise `InvalidCellError` for the first cell in the mask `is_invalid`, if there is one."""
    invalid_indices = np.flatnonzero(np.asarray(is_invalid))
    if len(invalid_indices):
        raise InvalidCellError(int(invalid_indices[0]), problem)


def convert_complex_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return nested cells of a Parquet or Feather file as text, and binary ones as text or hexadecimal."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if cells.type in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(cells.type):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.string())
        texts = [None if cell is None else f"0x{cell.hex()}" for cell in cells.to_pylist()]
    elif cells.type == pa.list_(pa.string()):
        return pc.binary_join(cells, ",")
    elif pa.types.is_nested(cells.type):
        texts = [None if cell is None else json.dumps(cell, default=str) for cell in cells.to_pylist()]
    else:
        return cells
    return pa.chunked_array([texts], pa.string())


MISSING_VALUES = ("", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "#n/a", "nan", "null", "none")
_CURRENCY_AND_SPACING = r"^US\$|^(USD|EUR|GBP)|(USD[TC]?|EUR|GBP)$|[\s'\x{2019}$€£¥₹₿]"
_SUFFIX_EXPONENTS = {"K": "e3", "k": "e3", "M": "e6", "B": "e9", "T": "e12", "%": "e-2"}
_AMBIGUOUS_NUMBER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}[KkMBT%]?"
# Excludes integers, times and URLs, which are slow to normalize and have no decimal mark.
# Non-ASCII cells match, because they can contain a full-width point or comma.
_DECIMAL_MARK_CANDIDATE = r"^[^:/]*([.,]|[^\x00-\x7f])[^:/]*$"
_SAMPLE_ROWS = 200
_MAX_NUMBER_BYTES = 40


def _build_number_pattern(mark: str) -> str:
    """Return the regular expression of a number whose decimal mark is `mark`."""
    separator = "," if mark == "." else r"\."
    integer_part = rf"[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}}|\d+"
    number = rf"(({integer_part})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+|[KkMBT%])?"
    return rf"[-+]?({number}|\d[.,]\d+[eE][-+]?\d+)".replace(r"\d", "[0-9]")


def _normalize_number_text(cells: pa.ChunkedArray) -> pd.Series:
    """Return the cells without currency symbols and spaces, and with `(3)` rewritten as `-3`."""
    text = (
        pc.replace_substring_regex(pc.utf8_normalize(cells, "NFKC"), _CURRENCY_AND_SPACING, "").to_pandas().fillna("")
    )
    return text.str.replace("\u2212", "-").str.replace(r"^\((.+)\)$", r"-\1", regex=True)


def infer_decimal_mark(data: pa.Table, default: str | None) -> str | None:
    """Return the decimal mark under which more cells of `data` are valid numbers.

    On a tie, return None if a number contains an ambiguous comma, and otherwise `default`.
    """
    for sample in (data.slice(0, _SAMPLE_ROWS), data):
        cells = pa.chunked_array([chunk for column in sample.columns for chunk in column.chunks], pa.string())
        short_cells = cells.filter(pc.less(pc.binary_length(cells), _MAX_NUMBER_BYTES))
        text = _normalize_number_text(
            short_cells.filter(pc.match_substring_regex(short_cells, _DECIMAL_MARK_CANDIDATE))
        )
        matches_point = text.str.fullmatch(_build_number_pattern("."))
        matches_comma = text.str.fullmatch(_build_number_pattern(","))
        point_margin = int((matches_point & ~matches_comma).sum() - (matches_comma & ~matches_point).sum())
        if point_margin:
            return "." if point_margin > 0 else ","
    return None if text[matches_point].str.contains(",").any() else default


def choose_decimal_mark(data: pa.Table, config: ParseConfig, default: str | None) -> str | None:
    """Return the mark that --decimal names, else the one that `infer_decimal_mark` infers."""
    if config.decimal:
        return "." if config.decimal == "point" else ","
    return infer_decimal_mark(data, default)


def parse_numbers(cells: pa.ChunkedArray, mark: str | None) -> Float64Array:
    """Return the cells as floats, NaN where empty. If `mark` is None, an ambiguous number is an error."""
    numbers = _cast_to_floats(cells) if mark == "." or cells.type != pa.string() else None
    if numbers is None:
        numbers = _parse_formatted_numbers(_normalize_number_text(cells.cast(pa.string())), mark)
    raise_if_invalid_cells(np.isinf(numbers), "is not a finite number.")
    return numbers


def _cast_to_floats(cells: pa.ChunkedArray) -> Float64Array | None:
    """Return the cells cast by Arrow, which is the fast path, or None if the cast fails."""
    if cells.type == pa.float64():
        return cells.to_numpy()
    try:
        return cells.cast(pa.float64(), safe=False).to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _parse_formatted_numbers(text: pd.Series, mark: str | None) -> Float64Array:
    if mark is None:
        raise_if_invalid_cells(
            text.str.fullmatch(_AMBIGUOUS_NUMBER), "can be read two ways. Add --decimal point or --decimal comma."
        )
    is_missing = text.str.lower().isin(MISSING_VALUES)
    raise_if_invalid_cells(~is_missing & ~text.str.fullmatch(_build_number_pattern(mark or ".")), "is not a number.")
    ungrouped = text.str.replace("." if mark == "," else ",", "")
    is_scientific = text.str.match(r"[-+]?\d[.,]\d+[eE]")
    text = text.where(is_scientific, ungrouped).mask(is_missing).str.replace(",", ".")
    for suffix, exponent in _SUFFIX_EXPONENTS.items():
        text = text.str.replace(suffix, exponent)
    return pa.chunked_array([pa.array(text)]).cast(pa.float64()).to_numpy()
