"""Read CSV files in chunks. Cells are text, except an order book's numbers, which Arrow parses in a thread pool."""

import csv
import io
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tradeground_base.errors import UserError
from tradeground_data.readers.cells import choose_decimal_mark
from tradeground_data.readers.columns import is_book_column
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.headers import HEADER_SEARCH_ROWS, TableHeader, find_header, mark_filler_rows
from tradeground_data.readers.table import RawTable

CHUNK_BYTES = 16 << 20
_ARROW_BLOCK_BYTES = 1 << 20
_HEAD_BYTES = 1 << 18
_DELIMITERS = "\t;|,"
_PARSER_THREADS = min(os.cpu_count() or 1, 4)
_PREFETCHED_BLOCKS = _PARSER_THREADS + 1


def read_csv_chunks(
    file: str, stream: io.BufferedIOBase, config: ImportConfig, byte_count: int = 0
) -> Iterator[RawTable]:
    """Yield the chunks of the UTF-8 table in `stream`. `byte_count` is its size, or 0 if that is unknown."""
    first_block = stream.read(CHUNK_BYTES).removeprefix(b"\xef\xbb\xbf")
    head = first_block[:_HEAD_BYTES].splitlines(keepends=True)
    head = head[: min(HEADER_SEARCH_ROWS, len(head) - (len(first_block) > _HEAD_BYTES))]
    lines = [line.decode() for line in head]
    header = find_header({delimiter: _split_lines(lines, delimiter) for delimiter in _DELIMITERS}, file, config)
    blocks = _read_blocks(first_block[sum(map(len, head[: header.row_count])) :], stream)
    first_row_number = header.row_count + 1
    mark = None
    used_columns: set[str] = set()
    for block, typed_data in _prefetch_typed_blocks(blocks, header):
        is_typed = typed_data is not None and mark == "."
        data: pa.Table = typed_data if is_typed else _parse_block(block, header, file, first_row_number)
        # A number such as 1.234 is ambiguous only in a semicolon-delimited file.
        mark = mark or choose_decimal_mark(data, config, None if header.delimiter == ";" else ".")
        chunk = RawTable(
            file,
            data,
            np.arange(first_row_number, first_row_number + len(data)),
            config,
            mark,
            has_header=header.has_names,
            used_columns=used_columns,
            estimated_file_rows=len(data) * byte_count // len(block),
        )
        yield chunk if is_typed else chunk.filter_rows(~mark_filler_rows(data))
        first_row_number += len(data)


def _split_lines(lines: list[str], delimiter: str) -> list[list[str]]:
    rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines)
    return [[cell.strip() for cell in cells] for cells in rows]


def _read_blocks(first_block: bytes, stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Yield `first_block` and the rest of `stream` in blocks that end at a line end outside quotes."""
    block_start = first_block
    while True:
        pieces = [block_start, stream.readline(CHUNK_BYTES)]
        quote_count = sum(piece.count(b'"') for piece in pieces if b'"' in piece)
        byte_count = sum(map(len, pieces))
        while quote_count % 2 and byte_count < 2 * CHUNK_BYTES and pieces[-1]:
            pieces.append(stream.readline(CHUNK_BYTES))
            quote_count += pieces[-1].count(b'"')
            byte_count += len(pieces[-1])
        if byte_count:
            yield b"".join(pieces)
        if not pieces[-1]:
            return
        block_start = stream.read(CHUNK_BYTES)


def _prefetch_typed_blocks(blocks: Iterator[bytes], header: TableHeader) -> Iterator[tuple[bytes, pa.Table | None]]:
    """Yield each block with its typed cells, or with None where it has to be parsed as text.

    Only an order book's blocks are typed, and not its first, whose text determines the decimal mark.
    """
    number_names = [name for name in header.names if is_book_column(name)]
    is_book = len(number_names) > len(header.names) / 2
    yield from ((block, None) for block in islice(blocks, 1 if is_book else None))
    column_types = dict.fromkeys(header.names, pa.string()) | dict.fromkeys(number_names, pa.float64())
    with ThreadPoolExecutor(_PARSER_THREADS) as pool:
        pending: deque[tuple[bytes, Future[pa.Table | None]]] = deque()
        for block in blocks:
            pending.append((block, pool.submit(_parse_with_arrow, block, header, column_types, use_threads=False)))
            if len(pending) > _PREFETCHED_BLOCKS:
                block, future = pending.popleft()
                yield block, future.result()
        yield from ((block, future.result()) for block, future in pending)


def _parse_block(block: bytes, header: TableHeader, file: str, first_row_number: int) -> pa.Table:
    data = _parse_with_arrow(block, header, dict.fromkeys(header.names, pa.string()), use_threads=True)
    return _parse_uneven_rows(block.decode(), header, file, first_row_number) if data is None else data


def _parse_with_arrow(
    block: bytes, header: TableHeader, column_types: dict[str, pa.DataType], use_threads: bool
) -> pa.Table | None:
    """Return None if the rows differ in width, a cell does not have its column's type, or the quoting is irregular."""
    has_quotes = b'"' in block
    # Arrow extends an unclosed quote to the end of the block, and ignores a quote that follows a space.
    if has_quotes and (block.count(b'"') % 2 or f'{header.delimiter} "'.encode() in block):
        return None
    with suppress(pa.ArrowInvalid):
        return pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=header.names, block_size=_ARROW_BLOCK_BYTES, use_threads=use_threads),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=column_types, null_values=[""], strings_can_be_null=True),
        )
    return None


def _parse_uneven_rows(text: str, header: TableHeader, file: str, first_row_number: int) -> pa.Table:
    """Parse with the `csv` module. A row may be wider than the header only by trailing empty cells."""
    width = len(header.names)
    rows: list[list[str]] = []
    csv.field_size_limit(CHUNK_BYTES)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            is_comment = bool(cells) and cells[0].startswith("#") and len(cells) != width
            if is_comment or not "".join(cells).strip():
                cells = [""] * width
            if len(cells) < width or "".join(cells[width:]).strip():
                raise csv.Error(f"it has {len(cells)} cells where the header has {width}")
            rows.append(cells[:width])
    except csv.Error as error:
        problem = "a quote is not closed" if "end of data" in str(error) else error
        raise UserError(f"{file}, row {first_row_number + len(rows)}: {problem}.") from None
    cells_by_column = ([cell or None for cell in cells] for cells in zip(*rows, strict=True))
    return pa.table([pa.array(cells, pa.string()) for cells in cells_by_column], names=header.names)
