"""Price tables in which an asset has no price on any row, and the time column has no recognized name."""

import pytest

from tests.tradeground_data.readers.price_builders import import_bars
from tradeground_base.errors import UserError


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prices.json", '{"close": {"2024-01-01": "."}}'),
        ("prices.csv", "session,close\n2024-01-01,n/a\n2024-01-02,n/a\n"),
        ("prices.csv", ",open,close,split,dividend\n2024-01-01,.,.,1,0\n2024-01-02,.,.,1,0\n"),
    ],
)
def test_file_without_prices_is_rejected(tmp_path, name, text):
    with pytest.raises(UserError, match=f"{name} has no rows of data"):
        import_bars(tmp_path, text, name)


def test_asset_without_prices_is_omitted(tmp_path):
    text = "session,AAA.Open,AAA.Close,BBB.Open,BBB.Close\n2024-01-01,10,11,n/a,n/a\n2024-01-02,11,12,n/a,n/a\n"
    bars = import_bars(tmp_path, text)
    assert bars["asset"].tolist() == ["AAA", "AAA"]
    assert bars["close"].tolist() == [11, 12]
