"""A key-value cache in SQLite, for completions, news scores and responses of data services."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tradeground_base.errors import UserError, translate_write_errors

IN_MEMORY = ":memory:"
_LOCK_TIMEOUT_SECONDS = 60


class CacheError(UserError):
    """A cache file is damaged, locked, or not a database."""

    def __init__(self, path: Path | str, reason: str) -> None:
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot use {self.args[0]} as a cache: {self.reason}."


@dataclass(frozen=True)
class CacheSchema:
    """The stored names of a cache. They are interpolated into SQL, so they must be constants of the source code."""

    table: str
    key_column: str
    value_column: str
    namespace_column: str | None = None
    """The first part of the primary key, if several caches share the table."""


class SqliteCache:
    """Maps strings to bytes or JSON values. Each write is committed before it returns, so it survives a killed process.

    A full disk raises `WriteError`, and any other failure of the database raises `CacheError`.
    """

    def __init__(self, path: Path | str, schema: CacheSchema, namespace: str = "") -> None:
        """Open `path`, and create it if necessary. `namespace` is the value of the schema's `namespace_column`."""
        self.path = path
        self._schema = schema
        if schema.namespace_column:
            self._key_columns = [schema.namespace_column, schema.key_column]
            self._key_prefix = [namespace]
            self._rows_clause = f"FROM {schema.table} WHERE {schema.namespace_column} = ?"
        else:
            self._key_columns = [schema.key_column]
            self._key_prefix = []
            self._rows_clause = f"FROM {schema.table} WHERE 1"
        with self._translate_errors():
            self._connection = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)
            try:
                self._create_table()
            except sqlite3.DatabaseError:
                self.close()
                raise

    def get_value(self, key: str, default: Any = None) -> Any:
        query = f"SELECT {self._schema.value_column} {self._rows_clause} AND {self._schema.key_column} = ?"
        with self._translate_errors():
            row = self._connection.execute(query, [*self._key_prefix, key]).fetchone()
            return default if row is None else _decode_value(row[0])

    def read_entries(self) -> dict[str, Any]:
        query = f"SELECT {self._schema.key_column}, {self._schema.value_column} {self._rows_clause}"
        with self._translate_errors():
            return {key: _decode_value(value) for key, value in self._connection.execute(query, self._key_prefix)}

    def write_entries(self, entries: Mapping[str, Any]) -> None:
        """Insert or replace `entries` in one transaction."""
        columns = [*self._key_columns, self._schema.value_column]
        placeholders = ", ".join("?" * len(columns))
        statement = f"INSERT OR REPLACE INTO {self._schema.table} ({', '.join(columns)}) VALUES ({placeholders})"
        rows = [(*self._key_prefix, key, _encode_value(value)) for key, value in entries.items()]
        with self._translate_errors(), self._connection:
            self._connection.executemany(statement, rows)

    def __len__(self) -> int:
        with self._translate_errors():
            row = self._connection.execute(f"SELECT count(*) {self._rows_clause}", self._key_prefix).fetchone()
        return int(row[0])

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _create_table(self) -> None:
        key_definitions = ", ".join(f"{column} TEXT" for column in self._key_columns)
        self._connection.execute(
            f"CREATE TABLE IF NOT EXISTS {self._schema.table} "
            f"({key_definitions}, {self._schema.value_column}, PRIMARY KEY ({', '.join(self._key_columns)}))"
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with translate_write_errors(self.path):
                yield
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise CacheError(self.path, str(error)) from None


def _encode_value(value: Any) -> bytes | str:
    return value if isinstance(value, bytes) else json.dumps(value)


def _decode_value(stored_value: bytes | str) -> Any:
    return stored_value if isinstance(stored_value, bytes) else json.loads(stored_value)
