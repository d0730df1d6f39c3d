"""Write CSV files that are safe from formula injection in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from tradeground_base.files import write_atomically

_FORMULA_PREFIXES = tuple(
    "=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH COMMERCIAL AT}"
)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 with a byte order mark, for Excel. Text is always quoted, so that it cannot start another cell."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerow(header)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [_escape_formula(cell) for cell in row] for row in rows
        )


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES) else cell
