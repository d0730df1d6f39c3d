import sqlite3
from contextlib import closing

import pytest

from tradeground_base.sqlite_cache import CacheError, CacheSchema, SqliteCache

SCHEMA = CacheSchema("answers", "question", "answer")
NAMESPACED_SCHEMA = CacheSchema("verdicts_1", "article", "verdict", namespace_column="scorer")


def test_write_is_visible_to_another_connection_before_close(tmp_path):
    entries = {"json": {"rows": [1, 2.5]}, "bytes": b"\x00\xff", "null": None, "text": "007"}
    with SqliteCache(tmp_path / "cache", SCHEMA) as writer, SqliteCache(tmp_path / "cache", SCHEMA) as reader:
        writer.write_entries({"text": "replaced"})
        writer.write_entries(entries)
        assert reader.read_entries() == entries
        assert len(reader) == 4
        assert reader.get_value("null", "default") is None
        assert reader.get_value("missing", "default") == "default"


def test_namespaces_share_a_table_of_the_released_schema(tmp_path):
    path = tmp_path / "cache"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(
            "CREATE TABLE verdicts_1 (scorer TEXT, article TEXT, verdict TEXT, PRIMARY KEY (scorer, article))"
        )
        connection.execute("INSERT INTO verdicts_1 VALUES ('first', 'key', '[1]')")
    with SqliteCache(path, NAMESPACED_SCHEMA, "first") as first, SqliteCache(path, NAMESPACED_SCHEMA, "b") as second:
        assert second.get_value("key") is None
        second.write_entries({"key": [2], "other": [3]})
        assert first.read_entries() == {"key": [1]}
        assert second.get_value("key") == [2]
        assert len(first) == 1


def test_non_database_file_raises_and_is_unchanged(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not a database" * 100)
    with pytest.raises(CacheError, match=r"notes\.txt as a cache: file is not a database"):
        SqliteCache(path, SCHEMA)
    assert path.read_text() == "not a database" * 100


def test_invalid_json_value_raises_cache_error(tmp_path):
    with SqliteCache(tmp_path / "cache", SCHEMA) as cache:
        with closing(sqlite3.connect(cache.path)) as connection, connection:
            connection.execute("INSERT INTO answers VALUES ('key', '{')")
        with pytest.raises(CacheError, match="Expecting"):
            cache.get_value("key")
