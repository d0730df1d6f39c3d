"""Options for parsing data files, for properties that a file does not state."""

import codecs
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, field_validator

from tradeground_base.config import BaseConfig

DateOrder = Literal["dmy", "mdy", "ymd"]


class ParseConfig(BaseConfig):
    """Options for parsing any data file."""

    heading = "File parsing"

    columns: dict[str, str] = Field({})
    """The column that holds a field, if its name is not recognized, such as close=Last."""
    timezone: str | None = None
    """The time zone of timestamps that have no UTC offset. The default is UTC."""
    date_order: DateOrder | None = None
    """The field order of dates such as 01/02/2024, if the file is ambiguous: dmy, mdy or ymd."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numbers such as 1,234, if the file is ambiguous: point or comma."""
    stamps: Literal["open", "close", "sample"] | None = None
    """What a price row's timestamp denotes: the bar's open, its close, or the time of a price sample."""
    encoding: str = "utf-8"
    """The character encoding of text files, such as cp1252, gb18030 or utf-16."""
    sheet: str | None = None
    """The name of the worksheet to read from an .xlsx file."""
    sentiment_scale: str | None = None
    """The most negative and most positive sentiment score in a news file, such as 0..1 or -100..100."""
    accept_jumps: bool = False
    """Accept price jumps that look like a split or a change of unit as real returns."""

    @property
    def codec(self) -> str:
        """The codec name to pass to `open` or `bytes.decode`. For UTF-8 it skips a byte order mark."""
        return "utf-8-sig" if self.encoding == "utf-8" else self.encoding

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)  # rejects codecs that are not text encodings, such as base64
            return codecs.lookup(name).name
        except (LookupError, ValueError):
            raise ValueError("expected a text encoding such as utf-8, cp1252, gb18030 or utf-16") from None

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("expected a time zone such as UTC or America/New_York") from None


class ImportConfig(ParseConfig):
    """The parsing options, and those that only `data import` accepts."""

    stream: str | None = None
    """bars, book, funding, transactions, metrics, pool, news, events, posts or indices. The default is inferred."""
    asset: str | None = None
    """The asset that the files describe. The default comes from a column or the file name."""
    interval: str | None = None
    """The length of the bars that trade ticks are aggregated into, such as 1m."""
    lag: str | None = None
    """An additional delay before each row becomes available, such as 2h or 14d."""
    collected_at: str | None = None
    """The download time of engagement counts or revised values, at which they become available."""
