import json

import pytest

from tradeground_base.errors import DamagedFileError, UserError
from tradeground_base.migrations import StoredFormat


def rename_price(values):
    return {"close": values["price"]}


def add_currency(values):
    return values | {"currency": "USD"}


FORMAT = StoredFormat([rename_price, add_currency])


@pytest.mark.parametrize(
    "stored",
    [
        {"format_version": 1, "price": 5},
        {"format_version": 2, "close": 5},
        {"format_version": 3, "close": 5, "currency": "USD"},
    ],
)
def test_every_version_is_migrated_in_memory(tmp_path, stored):
    path = tmp_path / "stored.json"
    path.write_text(json.dumps(stored))
    assert FORMAT.read_file(path) == {"format_version": 3, "close": 5, "currency": "USD"}
    assert path.read_text() == json.dumps(stored)


def test_newer_version_is_rejected(tmp_path):
    path = tmp_path / "stored.json"
    path.write_text('{"format_version": 4}')
    with pytest.raises(UserError, match="newer tradeground: its format_version is 4, and this version reads up to 3"):
        FORMAT.read_file(path)


@pytest.mark.parametrize("text", ["", '{"format_v', "[1]", '{"format_version": "2"}', '{"format_version": 0}'])
def test_malformed_file_is_reported_as_damaged(tmp_path, text):
    path = tmp_path / "stored.json"
    path.write_text(text)
    with pytest.raises(DamagedFileError, match=r"stored\.json is damaged"):
        FORMAT.read_file(path)
