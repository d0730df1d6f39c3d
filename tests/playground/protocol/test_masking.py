# ruff: noqa: RUF001
import pytest

from playground.protocol.masking import TextMasker


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Bitcoin (BTC) tops $62,000.50, up 4.5%", "[asset] tops [amount], up 4.5%"),
        ("BITCOIN and btc_usdt: #BitcoinETF, GBTC", "[asset] and [asset]_[coin]: #[asset], [asset]"),
        ("ETHUSDT, stETH and Ether trail Solana", "[coin], [coin] and [coin] trail [coin]"),
        ("Whether the method is ethical, near a dot", "Whether the method is ethical, near a dot"),
        (
            "Support at 62000, 61.5K, 0.85 and USD 9",
            "Support at [number], [amount], [number] and USD [amount]",
        ),
        ("Fund raises 2 billion, or €1.8B", "Fund raises [amount], or [amount]"),
        ("Slips to 60,000 days after the high", "Slips to [number] days after the high"),
        ("On March 5th, 2024, or 5 May, or 2024-03-05", "On [date], or [date], or [date]"),
        ("Best since Q4 2017 and the '21 top", "Best since [date] and the [date] top"),
        ("Price May Rise in May", "Price May Rise in [date]"),
        ("Up 2000%, 10x, 20-30% or 50 bps in 24 hours", "Up 2000%, 10x, 20-30% or 50 bps in 24 hours"),
        ("3 reasons to watch the 200-day mean in Web3", "3 reasons to watch the 200-day mean in Web3"),
        ("See https://example.com/2024/bitcoin", "See [address]"),
    ],
)
def test_names_dates_and_amounts_are_masked(text, expected):
    assert TextMasker({"BTCUSDT": ""})(text) == expected


def test_multiple_assets_are_masked_with_their_aliases():
    mask = TextMasker({"AAPL": "A ", "BRK.B": "B ", "1INCH-USD": "C ", "CAT": "D "})
    assert mask("Apple, BRK.B, 1INCH and CAT, not an apple or a cat") == (
        "[asset A], [asset B], [asset C] and [asset D], not an apple or a cat"
    )


def test_unnamed_asset_is_identified_by_market_name():
    assert (
        TextMasker({"ASSET": ""}, "sample:sp500")("S&P beats Bitcoin as an asset") == "[asset] beats [coin] as an asset"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("比特币于11月21日下跌", "[asset]于[date]下跌"),
        ("2023年6月9日比特幣(BTC)跌破3万美元", "[date][asset]跌破[amount]"),
        ("二〇二三年十二月五日以太坊和SOL涨至950美元", "[date][coin]和[coin]涨至[amount]"),
        ("BTC在24小时内上涨12%", "[asset]在24小时内上涨12%"),
        ("比特币现金站上六万美元", "[coin]站上[amount]"),
        ("ビットコイン、令和5年7月に900万円", "[asset]、[date]に[amount]"),
        ("\uff22\uff34\uff23が反発", "[asset]が反発"),
        ("비트코인이 2023년 7월 4일 상승", "[asset]이 [date] 상승"),
        ("Курс биткоина вырос 7 марта", "Курс [asset] вырос [date]"),
        ("El bitcóin sube el 7 de mayo de 2023", "El [asset] sube el [date]"),
        ("Bitcoin fällt am 7. März", "[asset] fällt am [date]"),
        ("Le bitcoin recule en mars, puis le 1er août", "Le [asset] recule en [date], puis le [date]"),
        ("Mars rover visits Rio de Janeiro", "Mars rover visits Rio de Janeiro"),
    ],
)
def test_non_english_names_dates_and_amounts_are_masked(text, expected):
    assert TextMasker({"BTCUSDT": ""})(text) == expected


@pytest.mark.parametrize(
    ("asset", "text", "expected"),
    [
        ("AAPL", "Apple (AAPL) slips", "[asset] slips"),
        ("AAPL", "Analysts Cut Apple Inc. (NASDAQ: AAPL)", "Analysts Cut [asset]"),
        ("AAPL", "苹果(AAPL)股价下跌", "[asset]股价下跌"),
        ("NASDAQ:AAPL", "Apple's AAPL slips", "[asset]'s [asset] slips"),
        ("aapl.us", "Apple (AAPL) slips", "[asset] slips"),
        ("BAC", "Bank of America slips", "[asset] slips"),
        ("ZWT", "Why Zenith Water Tools, Inc. (ZWT) Rose", "Why [asset] Rose"),
        ("ZWT", "Gross Domestic Product (GDP) rose", "Gross Domestic Product (GDP) rose"),
        ("贵州茅台", "今天贵州茅台上涨", "今天[asset]上涨"),
    ],
)
def test_company_name_is_masked(asset, text, expected):
    assert TextMasker({asset: ""})(text) == expected
