"""The unparsed cells of a data file, accessed by field, with errors that name the file and the row."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_data.bars import TimeArray, convert_to_time_column
from tradeground_data.readers import columns
from tradeground_data.readers.cells import (
    InvalidCellError,
    convert_complex_cells,
    parse_numbers,
    raise_if_invalid_cells,
)
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.timestamps import ParsedTimestamps, parse_times

SOURCE_COLUMNS = ["_file", "_row"]
"""The source file and row number of each stream row. These columns are dropped after deduplication."""
_TYPE_SAMPLE_ROWS = 1000
_NUMBER_LIKE = r"^\D{0,4}[-+\d.,'eE ]*\d\D{0,4}$"


@dataclass(frozen=True, eq=False)
class RawTable:
    """A file's table, or one chunk of it. Cells are parsed when a reader requests their column."""

    file: str
    data: pa.Table
    row_numbers: NDArray[np.int64]
    """Each row's number as a spreadsheet shows it. In other formats the first record is 1."""
    config: ImportConfig
    decimal_mark: str | None = "."
    display_names: Mapping[str, str] | None = None
    """The names that error messages use for columns that were renamed."""
    has_header: bool = True
    """False where the file does not name its columns."""
    used_columns: set[str] = dataclass_field(default_factory=set)
    """The columns whose cells were read. Copies of a table share this set."""
    estimated_file_rows: int = 0
    """The row count of the whole file, extrapolated from this chunk, or 0 if it is unknown."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def column_names(self) -> list[str]:
        return self.data.column_names

    @property
    def file_stem(self) -> str:
        return PurePath(self.file).name.split(".")[0]

    def find_column(self, field: str) -> str | None:
        """Return the name of the column that holds `field`, from --column or from the aliases, or None."""
        if requested_name := self.config.columns.get(field):
            name = (
                requested_name
                if requested_name in self.column_names
                else columns.find_by_alias(self.column_names, [columns.normalize_name(requested_name)])
            )
            if name is None:
                raise UserError(f"{self.file} has no column {requested_name!r}. {self.column_listing}")
            return name
        return columns.find_by_alias(self.column_names, columns.FIELD_ALIASES[field])

    def has_fields(self, *fields: str) -> bool:
        return all(self.find_column(field) for field in fields)

    def require_column(self, field: str) -> str:
        """Return the name of the column that holds `field`. Raise `UserError` if there is none."""
        if name := self.find_column(field):
            return name
        raise UserError(f"{self.file} has no {field} column. Name it with --column {field}=NAME. {self.column_listing}")

    @property
    def column_listing(self) -> str:
        """A sentence that lists the column names, for error messages."""
        return f"Its columns are {', '.join(self.column_names)[:200]}."

    def rename_columns(self, names: Sequence[str]) -> "RawTable":
        return replace(self, data=self.data.rename_columns(list(names)), has_header=True)

    def get_unused_columns(self) -> list[str]:
        """Return the columns that hold values and whose cells no reader has requested."""
        return [
            name
            for name, cells in zip(self.column_names, self.data.columns, strict=True)
            if name not in self.used_columns and cells.null_count < len(cells)
        ]

    def get_cells(self, name: str) -> pa.ChunkedArray:
        """Return column `name` and mark it as used. Columns with the same name must be equal."""
        self.used_columns.add(name)
        first, *duplicates = (self.data.column(index) for index in self.data.schema.get_all_field_indices(name))
        if not all(first.equals(duplicate) for duplicate in duplicates):
            raise UserError(f"{self.file} has two columns named {name!r}. Rename one.")
        return convert_complex_cells(first)

    def read_numbers(self, name: str | None) -> Float64Array:
        """Return column `name` as floats, NaN where a cell is empty. If `name` is None, all values are NaN."""
        if name is None:
            return np.full(len(self), np.nan)
        with self._locate_cell_errors(name):
            return parse_numbers(self.get_cells(name), self.decimal_mark)

    def read_texts(self, name: str | None) -> pd.Series:
        """Return column `name` as stripped strings, missing where a cell is empty or if `name` is None."""
        if name is None:
            return pd.Series(None, index=range(len(self)), dtype=str)
        text = self.get_cells(name).cast(pa.string()).to_pandas().str.strip().str.replace("\r\n", "\n")
        return text.mask(text == "")

    def read_timestamps(self, name: str) -> ParsedTimestamps:
        with self._locate_cell_errors(name):
            return parse_times(self.get_cells(name), self.config)

    def read_numeric_columns(self, names: Sequence[str]) -> dict[str, Float64Array]:
        """Parse the columns among `names` that mostly hold numbers. A non-numeric cell in one of them is an error."""
        numeric_fractions = {
            name: self.read_texts(name).dropna().head(_TYPE_SAMPLE_ROWS).str.contains(_NUMBER_LIKE).mean()
            for name in names
            if not pa.types.is_nested(self.data.field(self.column_names.index(name)).type)
        }
        return {
            name: self.read_numbers(name)
            for name, fraction in numeric_fractions.items()
            if fraction > 0.5 or self._is_sparse_numeric_column(name)
        }

    def _is_sparse_numeric_column(self, name: str) -> bool:
        """Return whether column `name` has at least one number, and otherwise only missing values."""
        try:
            return not np.isnan(parse_numbers(self.get_cells(name), self.decimal_mark)).all()
        except InvalidCellError:
            return False

    @cached_property
    def time_column(self) -> str:
        """The name of the time column: a known alias, else the first column that holds dates."""
        if name := self.find_column("time") or self.find_column("close_time"):
            return name
        if not len(self):  # every row was filtered out, so there is no cell to inspect or to parse
            return self.column_names[0]
        for name, cells in zip(self.column_names, self.data.slice(0, 1).columns, strict=True):
            is_leading_date_column = name == self.column_names[0] and columns.has_timestamp_prefix(str(cells[0]))
            if pa.types.is_temporal(cells.type) or is_leading_date_column:
                return name
        return self.require_column("time")

    @cached_property
    def time_of_day_column(self) -> str | None:
        """The column that holds the time of day, where the time column has only the date."""
        name = columns.find_by_alias(
            [name for name in self.column_names if name != self.time_column], ["time", "timeutc"]
        )
        if name is None and not self.has_header:
            name = next(iter(self.column_names[self.column_names.index(self.time_column) + 1 :]), None)
        if name and self.read_texts(name).str.match(r"\d\d?:\d\d").any():
            return None if self.read_texts(self.time_column).str.contains(r":|\d{9}").any() else name
        return None

    @cached_property
    def timestamps(self) -> ParsedTimestamps:
        """The timestamp of every row. A row without one is an error."""
        table = self
        name = self.time_column
        if self.time_of_day_column:
            joined = (self.read_texts(name) + " " + self.read_texts(self.time_of_day_column).fillna("")).str.strip()
            table = replace(self, data=pa.table({name: pa.array(joined, pa.string())}))
        timestamps = table.read_timestamps(name)
        self.raise_if_invalid(np.isnat(timestamps.utc), name, "is empty. Every row needs a date.")
        return timestamps

    @cached_property
    def collected_at(self) -> TimeArray:
        """The download time of each row, or NaT. A date without a time denotes the end of that day."""
        if name := self.find_column("collected_at"):
            return self.read_timestamps(name).latest_utc
        try:
            timestamps = parse_times(pa.chunked_array([[self.config.collected_at]], pa.string()), self.config)
        except InvalidCellError as error:
            raise UserError(f"--collected-at {self.config.collected_at!r} {error.problem}") from None
        return timestamps.latest_utc.repeat(len(self))

    def raise_if_invalid(self, is_invalid: Any, name: str, problem: str) -> None:
        """Raise `UserError` for the first row in the mask `is_invalid`, quoting its cell in column `name`."""
        with self._locate_cell_errors(name):
            raise_if_invalid_cells(is_invalid, problem)

    @contextmanager
    def _locate_cell_errors(self, name: str) -> Iterator[None]:
        """Convert an `InvalidCellError` in column `name` to a `UserError` with the file, row number and value."""
        try:
            yield
        except InvalidCellError as error:
            value = self.get_cells(name)[error.index].as_py()
            quoted_value = "" if value is None else f" {str(value)[:60]!r}"
            name = (self.display_names or {}).get(name, name)
            raise UserError(
                f"{self.file}, row {self.row_numbers[error.index]}: {name}{quoted_value} {error.problem}"
            ) from None

    def filter_rows(self, mask: Any) -> "RawTable":
        mask = np.asarray(mask, bool)
        return self if mask.all() else replace(self, data=self.data.filter(mask), row_numbers=self.row_numbers[mask])

    def build_stream_rows(self, time: TimeArray, available_at: TimeArray, **values: Any) -> pd.DataFrame:
        """Return stream rows with the columns `values` and the source columns.

        An `available_at` column in the file can only delay a row, unless --column selected it.
        """
        if name := self.find_column("available_at"):
            stated_times = (self.timestamps if name == self.time_column else self.read_timestamps(name)).latest_utc
            is_override = ~np.isnat(stated_times) & ("available_at" in self.config.columns)
            available_at = np.fmax(stated_times, np.where(is_override, time, available_at))
        source_columns = {"_file": self.file, "_row": self.row_numbers}
        times = {"time": convert_to_time_column(time), "available_at": convert_to_time_column(available_at)}
        return pd.DataFrame(times | values | source_columns, copy=False)


def format_source(rows: pd.DataFrame, index: object) -> str:
    """Return the file and row number of the stream row with the label `index`."""
    file = rows["_file"][index]
    row_number = rows["_row"][index]
    return f"{file}, row {row_number}" if row_number else str(file)


def concat_chunks(chunks: Sequence[RawTable]) -> RawTable:
    """Concatenate the chunks of one file into one table."""
    tables = [chunk.data for chunk in chunks]
    data = pa.concat_tables(table.cast(tables[0].schema) for table in tables)
    return replace(chunks[0], data=data, row_numbers=np.concatenate([chunk.row_numbers for chunk in chunks]))
