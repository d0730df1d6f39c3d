"""The score types, their stored columns, and the protocol that every scorer implements."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import pandas as pd

ASPECTS = ("sentiment", "risk")
MIN_SCORE = 1
NEUTRAL_SCORE = 3
MAX_SCORE = 5
SCORE_VALUES = range(MIN_SCORE, MAX_SCORE + 1)
SENTIMENT_LABEL_SCORES = {"negative": 2, "bearish": 2, "neutral": 3, "positive": 4, "bullish": 4}
"""The score of each three-class sentiment label."""


class AspectScore(NamedTuple):
    value: int
    confidence: float
    reason: str


ArticleScores = dict[str, AspectScore]
"""One article's scores, keyed by aspect."""


class NewsScorer(Protocol):
    """A scorer loads its model, or opens its connection, on first use."""

    @property
    def identity(self) -> str:
        """A hash of everything that determines the scores. It is the cache namespace."""

    @property
    def aspects(self) -> Sequence[str]: ...

    def score_articles(self, articles: Sequence[str]) -> Iterator[dict[int, ArticleScores | None]]:
        """Yield batches of scores as they arrive, keyed by index in `articles`. None marks a failure."""


def get_score_columns(aspect: str) -> tuple[str, str, str]:
    """Return the FinRL crypto task's column names for the fields of an `AspectScore`."""
    return f"{aspect}_score", f"confidence_score_{aspect}", f"reasoning_{aspect}"


def build_article_texts(rows: pd.DataFrame, max_characters: int) -> list[str]:
    """Return each row's scorer input: its title, a newline, and the first `max_characters` of its text."""
    titles = rows["title"].fillna("").tolist()
    texts = rows["text"].fillna("").tolist()
    return [
        f"{title}\n{text.removeprefix(title)[:max_characters]}".strip()
        for title, text in zip(titles, texts, strict=True)
    ]
