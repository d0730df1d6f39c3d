import json

import pytest
from typer.testing import CliRunner

from tradeground.cli.data import data_app
from tradeground_base.errors import UserError


def invoke_data_command(*arguments):
    return CliRunner().invoke(data_app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_info_reports_imported_streams(tmp_path):
    prices = tmp_path / "prices.csv"
    news = tmp_path / "news.csv"
    directory = tmp_path / "market"
    rows = "".join(f"01/02/2024 {hour}:00;{hour},5\n" for hour in (10, 11, 11, 12, 15))
    prices.write_text(f"Zeit;Kurs\n{rows}")
    news.write_text("date,title\n2024-02-01,[bold]Hello\n")
    options = ["--column", "close=Kurs", "--timezone", "Europe/Berlin", "--date-order", "dmy"]
    assert "BTC" in invoke_data_command("import", prices, "--out", directory, "--asset", "BTC", *options)
    invoke_data_command("import", news, "--out", directory)

    metadata = json.loads(invoke_data_command("info", directory, "--json"))
    bars = {"rows": 4, "start": "2024-02-01T09:00:00Z", "end": "2024-02-01T14:00:00Z", "duplicates": 1}
    assert (
        metadata["streams"]["bars"]
        == bars
        == json.loads(invoke_data_command("info", prices, "--json", *options))["streams"]["bars"]
    )
    assert (metadata["interval"], metadata["streams"]["news"]["rows"]) == ("1h", 1)
    assert (metadata["assets"]["BTC"]["gaps"], metadata["assets"]["BTC"]["missing_bars"]) == (1, 2)
    assert "2024-02-01T11:00:00Z  2024-02-01T14:00:00Z  2" in invoke_data_command("info", directory)
    assert json.loads(invoke_data_command("info", news, "--json"))["assets"] == {}


def test_stored_simulation_has_same_info_as_spec(tmp_path):
    for _ in range(2):
        assert "simulated" in invoke_data_command("simulate", "sim:hard,bars=300", "--out", tmp_path)
    assert invoke_data_command("info", tmp_path, "--json") == invoke_data_command("info", "sim:hard,bars=300", "--json")
    assert "planted" not in invoke_data_command("info", tmp_path)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--column", "close", "close=Last"),
        ("--column", "clse=Last", "Did you mean 'close'"),
        ("--column", "close=Last", "no column 'Last'"),
        ("--stream", "new", "Did you mean 'news'"),
        ("--timezone", "Mars/Olympus", "America/New_York"),
        ("--date-order", "dym", "date_order"),
        ("--lag", "1h", "holds prices"),
    ],
)
def test_invalid_import_option_raises(tmp_path, option, value, message):
    (tmp_path / "a.csv").write_text("date,close\n2024-01-01,1\n2024-01-02,2\n")
    with pytest.raises(UserError, match=message):
        invoke_data_command("import", tmp_path / "a.csv", "--out", tmp_path / "market", option, value)
    assert not (tmp_path / "market").exists()
