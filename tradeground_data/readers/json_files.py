"""Read JSON and JSON Lines files, and extract the rows from the envelopes in which APIs and pandas wrap them."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, islice, zip_longest
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from tradeground_base.errors import UserError
from tradeground_data.readers.cells import choose_decimal_mark
from tradeground_data.readers.columns import FIELD_ALIASES, has_timestamp_prefix, normalize_name
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.headers import make_positional_names
from tradeground_data.readers.table import RawTable

ENVELOPE_KEYS = ("data", "Data", "result", "results", "articles", "items", "feed")
_SYMBOL_KEYS = ("symbol", "ticker", "pair")
_OHLC = ("time", "open", "high", "low", "close")
# The names of an array's cells, by its length.
_KRAKEN_LAYOUTS = {
    8: (*_OHLC, "vwap", "volume", "count"),
    7: ("price", "volume", "time", "side", "order_type", "misc", "trade_id"),
    3: ("time", "bid", "ask"),
}
_BYBIT_LAYOUTS = {7: (*_OHLC, "volume", "turnover"), 5: _OHLC}
_NUMBERED_KEY = re.compile(r"^\d+[a-z]?[.:] ")
_ASSET_NAMES = frozenset(FIELD_ALIASES["asset"])


def extract_rows(value: Any) -> list[Any]:
    """Return the rows in `value`, each an object or an array. A ticker in the envelope becomes a `symbol` cell."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    for extract in (
        _extract_kraken_rows,
        _extract_bybit_rows,
        _extract_alpaca_rows,
        _extract_alpha_vantage_rows,
        _extract_yahoo_chart,
        _extract_twelve_data_rows,
        _extract_coingecko_rows,
        _extract_split_frame,
    ):
        if (rows := extract(value)) is not None:
            return rows
    rows = _extract_generic_rows(value)
    if rows is None:
        return [value]
    return _add_symbol(rows, next((value[key] for key in _SYMBOL_KEYS if key in value), None))


def _extract_generic_rows(value: dict[str, Any]) -> list[Any] | None:
    """Return the rows of an envelope that no vendor-specific extractor matches, or None if `value` is one row."""
    for key in ENVELOPE_KEYS:
        if isinstance(value.get(key), list | dict):
            return extract_rows(value[key])
    if value and all(isinstance(item, dict) for item in value.values()):
        if all(map(has_timestamp_prefix, value)):  # pandas, orient="index"
            return [{"time": label} | record for label, record in value.items()]
        labels = dict.fromkeys(label for item in value.values() for label in item)  # pandas, orient="columns"
        if len(labels) * len(value) <= 2 * sum(map(len, value.values())):
            return [{"index": label} | {key: item.get(label) for key, item in value.items()} for label in labels]
    lists = {key: item for key, item in value.items() if isinstance(item, list)}
    if len(lists) == 1 and all(isinstance(item, dict) for item in next(iter(lists.values()))):
        return next(iter(lists.values()))
    has_time_column = any(normalize_name(key) in (*FIELD_ALIASES["time"], "ticks") for key in lists)
    if lists and (len(lists) == len(value) or has_time_column) and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return None


def _extract_kraken_rows(value: dict[str, Any]) -> list[Any] | None:
    result = value.get("result")
    if "error" not in value or not isinstance(result, dict) or "last" not in result:
        return None
    rows = []
    for pair, arrays in result.items():
        if isinstance(arrays, list):
            rows += _add_symbol(_name_cells(arrays, _KRAKEN_LAYOUTS), pair)
    return rows


def _extract_bybit_rows(value: dict[str, Any]) -> list[Any] | None:
    result = _get_nested_value(value, "result", "list")
    if not isinstance(result, list):
        return None
    rows = _name_cells(result, _BYBIT_LAYOUTS) if "retCode" in value else result
    return _add_symbol(rows, value["result"].get("symbol"))


def _extract_alpaca_rows(value: dict[str, Any]) -> list[Any] | None:
    """Extract the bars of a response that holds one list for each symbol."""
    bars_by_symbol = value.get("bars")
    if not isinstance(bars_by_symbol, dict) or not all(isinstance(bars, list) for bars in bars_by_symbol.values()):
        return None
    return [row for symbol, bars in bars_by_symbol.items() for row in _add_symbol(bars, symbol)]


def _extract_alpha_vantage_rows(value: dict[str, Any]) -> list[Any] | None:
    series_key = next((key for key in value if key != "Meta Data"), "")
    series = value.get(series_key)
    if not isinstance(value.get("Meta Data"), dict) or not isinstance(series, dict):
        return None
    metadata = _strip_key_numbers(value["Meta Data"])
    # A weekly or monthly row is dated by the last trading day of its period.
    time_name = "close_time" if re.search(r"\b(Weekly|Monthly)\b", series_key) else "time"
    rows = [
        {time_name: _append_utc_offset(time, metadata.get("Time Zone"))} | _strip_key_numbers(record)
        if isinstance(record, dict)
        else record
        for time, record in series.items()
    ]
    symbol_keys = ("Symbol", "From Symbol", "To Symbol", "Digital Currency Code", "Market Code")
    return _add_symbol(rows, "".join(str(metadata.get(key, "")) for key in symbol_keys))


def _extract_yahoo_chart(value: dict[str, Any]) -> list[Any] | None:
    chart = _get_nested_value(value, "chart", "result", 0)
    quote = _get_nested_value(chart, "indicators", "quote", 0)
    if not isinstance(quote, dict):
        return None
    adjusted = _get_nested_value(chart, "indicators", "adjclose", 0, "adjclose")
    columns = {"time": chart.get("timestamp"), **quote, "adj_close": adjusted}
    columns = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip_longest(*columns.values())]
    return _add_symbol(rows, _get_nested_value(chart, "meta", "symbol"))


def _extract_twelve_data_rows(value: dict[str, Any]) -> list[Any] | None:
    if not isinstance(value.get("meta"), dict) or not isinstance(value.get("values"), list):
        return None
    zone = value["meta"].get("exchange_timezone")
    rows = [
        row | {"datetime": _append_utc_offset(row["datetime"], zone)}
        if isinstance(row, dict) and "datetime" in row
        else row
        for row in value["values"]
    ]
    return _add_symbol(rows, value["meta"].get("symbol"))


def _extract_coingecko_rows(value: dict[str, Any]) -> list[Any] | None:
    """Extract only the prices. CoinGecko's volumes cover the trailing 24 hours, not one bar."""
    points = value.get("prices")
    if not isinstance(points, list) or not all(isinstance(point, list) for point in points):
        return None
    return [dict(zip(("snapped_at", "price"), point, strict=False)) for point in points]


def _extract_split_frame(value: dict[str, Any]) -> list[Any] | None:
    """Extract arrays that come with a list of column names: pandas with orient="split", or Nasdaq Data Link."""
    frame = value.get("dataset") or value.get("dataset_data") or value
    names = _get_nested_value(frame, "columns") or _get_nested_value(frame, "column_names")
    arrays = _get_nested_value(frame, "data")
    if not isinstance(names, list) or not isinstance(arrays, list) or not all(isinstance(name, str) for name in names):
        return None
    rows = _name_cells(arrays, {len(names): tuple(names)})
    labels = frame.get("index")
    if isinstance(labels, list) and len(labels) == len(rows):
        return [
            {"index": label} | row if isinstance(row, dict) else row for label, row in zip(labels, rows, strict=True)
        ]
    return rows


def _get_nested_value(value: Any, *path: str | int) -> Any:
    """Return `value[path[0]][path[1]]...`, or None where that does not exist."""
    with suppress(LookupError, TypeError):
        for key in path:
            value = value[key]
        return value
    return None


def _strip_key_numbers(record: dict[str, Any]) -> dict[str, Any]:
    """Turn keys such as `1. open` into `open`."""
    return {_NUMBERED_KEY.sub("", key): cell for key, cell in record.items()}


def _append_utc_offset(text: Any, zone: Any) -> Any:
    """Append the UTC offset of `zone` to a local time of day. A date without a time is returned unchanged."""
    if not isinstance(text, str) or not isinstance(zone, str) or ":" not in text:
        return text
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or ZoneInfo(zone)).isoformat()
    except (ValueError, LookupError, OSError):
        return f"{text} {zone}"  # the time parser reports it with its row


def _name_cells(rows: list[Any], layouts: dict[int, tuple[str, ...]]) -> list[Any]:
    """Convert each array whose length is a key of `layouts` to an object with that layout's names."""
    return [
        dict(zip(layouts[len(row)], row, strict=True)) if isinstance(row, list) and len(row) in layouts else row
        for row in rows
    ]


def _add_symbol(rows: list[Any], symbol: Any) -> list[Any]:
    """Add `symbol` to each object, unless the objects name their asset."""
    if not symbol or not isinstance(symbol, str) or not rows or not isinstance(rows[0], dict):
        return rows
    if _ASSET_NAMES & set(map(normalize_name, rows[0])):
        return rows
    return [row | {"symbol": symbol} if isinstance(row, dict) else row for row in rows]


MAX_COLUMNS = 5_000
_BATCH_ROWS = 10_000


def read_json_table(file: str, content: bytes, config: ImportConfig) -> Iterator[RawTable]:
    """Yield the table in `content`, unless it has no columns.

    Records are converted to columns in batches, because as Python objects they take ten times their size in JSON.
    """
    numbered_records = _parse_records(file, content, config.codec)
    row_numbers: list[int] = []
    column_names: set[str] = set()
    tables: list[pa.Table] = []
    positional_names: list[str] | None = None
    while batch := list(islice(numbered_records, _BATCH_ROWS)):
        if not tables and isinstance(first := batch[0][1], list):
            positional_names = make_positional_names(len(first))
        records = [_convert_record_to_dict(record, positional_names) for _, record in batch]
        if None in records:
            row_number = batch[records.index(None)][0]
            raise UserError(f"{file}, row {row_number}: expected a record with the same layout as the others.")
        columns = {}
        for name, cells in _flatten_records(records):
            columns[name] = cells
            column_names.add(name)
            if len(column_names) > MAX_COLUMNS:
                raise UserError(f"{file} is over the limit of {MAX_COLUMNS:,} distinct keys. Write one object per row.")
        if columns:
            tables.append(pa.table(columns))
            row_numbers += [row_number for row_number, _ in batch]
    if tables:
        data = pa.concat_tables(tables, promote_options="default")
        mark = choose_decimal_mark(data, config, ".")
        yield RawTable(file, data, np.array(row_numbers), config, mark, has_header=positional_names is None)


def _parse_records(file: str, content: bytes, codec: str) -> Iterator[tuple[int, Any]]:
    """Return each record with its row number, or with its line number in JSON Lines."""
    try:
        return enumerate(extract_rows(_parse_json(content.decode(codec))), 1)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    return _parse_lines(file, content, codec)


def _parse_lines(file: str, content: bytes, codec: str) -> Iterator[tuple[int, Any]]:
    for line_number, line in enumerate(io.TextIOWrapper(io.BytesIO(content), codec), 1):
        try:
            value = _parse_json(line) if line.strip() else {"data": []}
        except json.JSONDecodeError as error:
            raise UserError(f"{file}, line {line_number}: not valid JSON ({error.msg}).") from None
        for record in extract_rows(value) if _is_response_page(value) else [value]:
            yield line_number, record


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python limits the digits of an integer
        raise json.JSONDecodeError("an integer has too many digits", text, 0) from None


def _is_response_page(value: Any) -> bool:
    """Return whether a JSON Lines value is a whole API response with many rows, instead of one row."""
    if not isinstance(value, dict):
        return False
    return list in map(type, map(value.get, ENVELOPE_KEYS)) or isinstance(value.get("result"), dict)


def _convert_record_to_dict(record: Any, names: list[str] | None) -> Any:
    """Return `record` as a dict, or None if it is not an array that matches `names` (an object, without `names`)."""
    if names is None:
        return record if isinstance(record, dict) else None
    if isinstance(record, list) and len(record) == len(names):
        return dict(zip(names, record, strict=True))
    return None


def _flatten_records(records: list[dict[str, Any]], prefix: str = "") -> Iterator[tuple[str, pa.Array]]:
    """Yield the flattened columns. Cells are text, so that long ids and integers over 64 bits stay exact."""
    for key in dict.fromkeys(chain.from_iterable(records)):
        cells = [record.get(key) for record in records]
        if dict in map(type, cells):
            yield from _flatten_records([cell if isinstance(cell, dict) else {} for cell in cells], f"{prefix}{key}.")
            cells = [None if isinstance(cell, dict) else cell for cell in cells]
            if cells.count(None) == len(cells):
                continue
        name = (prefix + key).encode(errors="replace").decode()
        yield name, pa.array(list(map(_convert_cell_to_text, cells)), pa.string())


def _convert_cell_to_text(cell: Any) -> bytes | str | None:
    if isinstance(cell, str):
        return cell.encode(errors="replace") or None  # truncated text can end in an unpaired surrogate
    if cell is None:
        return None
    return str(cell) if type(cell) is int else json.dumps(cell)
