"""Open the tables at a path: directories, archives, compression, file formats and size limits."""

import bz2
import csv
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from tradeground_base.errors import UserError
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.csv_files import read_csv_chunks
from tradeground_data.readers.json_files import read_json_table
from tradeground_data.readers.table import RawTable
from tradeground_data.readers.workbooks import read_workbook

MAX_BYTES = 4 << 30
MAX_JSON_BYTES = 512 << 20
MAX_WORKBOOK_BYTES = 512 << 20
MAX_CELLS = 400_000_000
_CHUNK_ROWS = 65_536
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_YAHOO_FIELDS = ("Open", "High", "Low", "Close", "Adj Close", "Volume")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_COLUMNAR_SUFFIXES = (".parquet", ".pq", ".feather", ".arrow")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_DATA_SUFFIXES = (
    ".csv",
    ".tsv",
    ".zip",
    ".tar",
    *_WORKBOOK_SUFFIXES,
    *_JSON_SUFFIXES,
    *_COLUMNAR_SUFFIXES,
    *_DECOMPRESSORS,
)
_READ_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, csv.Error)


def open_tables(path: Path, config: ImportConfig) -> Iterator[Iterator[RawTable]]:
    """Yield each table at `path` as a lazy iterator of chunks. Exhaust one iterator before requesting the next."""
    if path.is_dir():
        for member in sorted(path.rglob("*")):
            if member.is_file() and _is_data_file(str(member.relative_to(path))):
                yield from open_tables(member, config)
    elif not path.exists():
        raise UserError(f"No such file: {path}")
    else:
        with path.open("rb") as stream:
            yield from _unpack_tables(str(path), PurePath(path.name.lower()), stream, path.stat().st_size, config)


def _is_data_file(member: str) -> bool:
    """Return whether a member of a directory or archive has a supported suffix and is not hidden or temporary."""
    path = PurePath(member.lower())
    return path.suffix in _DATA_SUFFIXES and not any(part.startswith((".", "__", "~$")) for part in path.parts)


def _unpack_tables(
    file: str, name: PurePath, stream: Any, size: int, config: ImportConfig
) -> Iterator[Iterator[RawTable]]:
    """Yield the tables in `stream`, removing one suffix of `name` per compression layer. `size` is 0 if unknown."""
    _validate_size(file, size, MAX_JSON_BYTES if name.suffix in _JSON_SUFFIXES else MAX_BYTES)
    with _convert_read_errors(file, config):
        if name.suffix in _DECOMPRESSORS:
            inner_name = name.with_suffix(".tar" if name.suffix == ".tgz" else "")
            yield from _unpack_tables(file, inner_name, _DECOMPRESSORS[name.suffix](stream), 0, config)
        elif name.suffix in (".zip", ".tar"):
            for member, member_size, content in _iterate_archive_members(stream, name.suffix):
                yield from _unpack_tables(f"{file}/{member}", PurePath(member.lower()), content, member_size, config)
        else:
            chunks = (chunk for chunk in _read_chunks(file, name.suffix, stream, size, config) if len(chunk))
            if first_chunk := next(chunks, None):
                yield chain([first_chunk], chunks)


def _iterate_archive_members(stream: Any, suffix: str) -> Iterator[tuple[str, int, Any]]:
    """Yield the name, uncompressed size and stream of each data file in a zip or tar archive."""
    if suffix == ".zip":
        with zipfile.ZipFile(stream) as zip_archive:
            for entry in zip_archive.infolist():
                if _is_data_file(entry.filename) or len(zip_archive.infolist()) == 1:
                    yield entry.filename, entry.file_size, zip_archive.open(entry)
    else:
        with tarfile.open(fileobj=stream, mode="r:") as tar_archive:
            for member in tar_archive:
                if member.isfile() and _is_data_file(member.name) and (content := tar_archive.extractfile(member)):
                    yield member.name, member.size, content


def _read_chunks(file: str, suffix: str, stream: Any, size: int, config: ImportConfig) -> Iterator[RawTable]:
    with _convert_read_errors(file, config):
        if suffix in (".xls", ".xlsb", ".ods"):
            raise UserError(f"{file}: the {suffix} format is not supported. Save it as .xlsx or CSV.")
        if suffix in _WORKBOOK_SUFFIXES:
            content = stream.read(MAX_WORKBOOK_BYTES + 1)
            _validate_size(file, len(content), MAX_WORKBOOK_BYTES)
            yield read_workbook(file, content, config)
        elif suffix in _JSON_SUFFIXES:
            content = stream.read(MAX_JSON_BYTES + 1)
            _validate_size(file, len(content), MAX_JSON_BYTES)
            yield from read_json_table(file, content, config)
        elif suffix in _COLUMNAR_SUFFIXES:
            yield from _read_columnar_chunks(file, suffix, stream, config)
        else:
            utf8_stream = stream if config.encoding == "utf-8" else _transcode_to_utf8(stream, config.encoding)
            for chunk in read_csv_chunks(file, utf8_stream, config, size):
                _validate_size(file, stream.tell() if stream.seekable() else 0, MAX_BYTES)
                yield chunk


def _transcode_to_utf8(stream: Any, encoding: str) -> io.BufferedReader:
    return io.BufferedReader(pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8"))


def _read_columnar_chunks(file: str, suffix: str, stream: Any, config: ImportConfig) -> Iterator[RawTable]:
    source = pa.OSFile(file) if isinstance(stream, io.BufferedReader) and Path(file).is_file() else None
    source = source or pa.BufferReader(stream.read(MAX_BYTES))
    if suffix in (".parquet", ".pq"):
        reader = pyarrow.parquet.ParquetFile(source)
        declared_cell_count = reader.metadata.num_rows * reader.metadata.num_columns
        batches = reader.iter_batches(_CHUNK_ROWS)
    else:
        reader = pa.ipc.open_file(source)
        declared_cell_count = 0
        batches = map(reader.get_batch, range(reader.num_record_batches))
    row_count = 0
    for batch in batches:
        if max(declared_cell_count, (row_count + len(batch)) * batch.num_columns) > MAX_CELLS:
            raise UserError(f"{file} is over the limit of {MAX_CELLS:,} cells. Split it by period.")
        batch.validate(full=True)  # a corrupt Feather file can hold offsets outside its buffers
        data = pa.table(batch).rename_columns([_flatten_column_name(name) for name in batch.schema.names])
        yield RawTable(file, data, np.arange(row_count + 1, row_count + 1 + len(batch)), config)
        row_count += len(batch)


def _flatten_column_name(name: str) -> str:
    """Convert a two-level name that pandas stored as `('Close', 'SPY')` to ticker and field on separate lines."""
    match = re.fullmatch(r"\('(.+)', '(.+)'\)", name)
    if not match:
        return name
    return "\n".join(sorted(match.groups(), key=lambda part: part in _YAHOO_FIELDS))


def _validate_size(file: str, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise UserError(f"{file} is over the limit of {max_bytes >> 20:,} MiB unpacked. Split it by period.")


@contextmanager
def _convert_read_errors(file: str, config: ImportConfig) -> Iterator[None]:
    """Convert decoding, decompression and format errors to a `UserError` that names `file`."""
    try:
        yield
    except UnicodeError:
        raise UserError(
            f"{file} is not valid {config.encoding} text. Pass the encoding that it was saved in with --encoding, "
            "such as cp1252 (Western European Windows), gb18030 (Chinese Windows) or utf-16 (Excel's Unicode Text)."
        ) from None
    except (*_READ_ERRORS, pa.ArrowException, RuntimeError) as error:
        raise UserError(f"{file} cannot be read: {' '.join(str(error).split())[:200]}") from None
