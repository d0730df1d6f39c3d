"""Read news, events and social media posts. Sentiment and risk scores are converted to 1 to 5, with 3 neutral."""

import hashlib
import re
from collections import defaultdict

import numpy as np
import pandas as pd

from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_base.progress import log_info
from tradeground_data.bars import DAY, TimeArray, convert_to_time_column
from tradeground_data.readers import columns
from tradeground_data.readers.cells import MISSING_VALUES
from tradeground_data.readers.table import RawTable

SCORE_SCALE = (1.0, 5.0)
_SIGNED_SCALE = (-1.0, 1.0)
_COMMON_SCALES = ((0, 1), (-1, 1), (0, 2), (1, 3), (0, 4), (1, 5), (-2, 2), (0, 10), (-5, 5), (0, 100), (-100, 100))
# Alpha Vantage, VADER and TextBlob define these columns from -1 to 1.
_SIGNED_NAMES = ("overallsentimentscore", "compound", "polarity")
_LABEL_NAMES = ("sentiment", "sentimentlabel", "overallsentimentlabel")
_SENTIMENT_NAMES = ("sentimentscore", *_SIGNED_NAMES, *_LABEL_NAMES)
_LABEL_SCORES = {
    "verynegative": 1.0,
    "verybearish": 1.0,
    "negative": 2.0,
    "bearish": 2.0,
    "somewhatbearish": 2.5,
    "neutral": 3.0,
    "mixed": 3.0,
    "somewhatbullish": 3.5,
    "positive": 4.0,
    "bullish": 4.0,
    "verypositive": 5.0,
    "verybullish": 5.0,
}
# Temporary columns: the names, in the file, of the scores that have no scale yet and of a column of labels.
_UNSCALED_COLUMN = "_sentiment_column"
_LABEL_COLUMN = "_sentiment_label_column"
_SCALE_BOUND = r"\s*([-+]?[0-9]{1,9}(?:\.[0-9]{1,9})?)\s*"


def read_scores(table: RawTable) -> dict[str, object]:
    """Return the columns of the FinRL task that the table has: each aspect's score, confidence and reasoning."""
    scores: dict[str, object] = {}
    for aspect, aliases, read_aspect in (
        ("sentiment", _SENTIMENT_NAMES, _read_sentiment),
        ("risk", ("riskscore",), _read_risk),
    ):
        name = (
            table.find_column(aspect)
            if aspect in table.config.columns
            else columns.find_by_alias(table.column_names, aliases)
        )
        if name:
            scores |= read_aspect(table, name)
        if name := columns.find_by_alias(table.column_names, [f"confidencescore{aspect}"]):
            scores[f"confidence_score_{aspect}"] = table.read_numbers(name)
        if name := columns.find_by_alias(table.column_names, [f"reasoning{aspect}"]):
            scores[f"reasoning_{aspect}"] = table.read_texts(name)
    return scores


def parse_scale(text: str) -> tuple[float, float]:
    """Return the most negative and the most positive score of a scale written as `MIN..MAX`."""
    match = re.fullmatch(rf"{_SCALE_BOUND}\.\.{_SCALE_BOUND}", text)
    if not match or float(match[1]) == float(match[2]):
        raise UserError(f"--sentiment-scale must be two different numbers, such as 0..1 or -100..100 (got {text!r}).")
    return float(match[1]), float(match[2])


def _read_sentiment(table: RawTable, name: str) -> dict[str, object]:
    """Return the sentiment columns. Without --sentiment-scale, numbers are left for `rescale_sentiment`."""
    text = table.read_texts(name)
    label_scores = text.str.lower().str.replace(r"[ _-]", "", regex=True).map(_LABEL_SCORES).to_numpy(float)
    if not np.isnan(label_scores).all():
        is_filled = text.notna() & ~text.str.lower().isin(MISSING_VALUES)
        table.raise_if_invalid(
            np.isnan(label_scores) & is_filled, name, "is not a label such as negative, neutral or positive."
        )
        return {"sentiment_score": label_scores}
    values = table.read_numbers(name)
    if np.isnan(values).all():
        return {"sentiment_score": values}
    if not table.config.sentiment_scale:
        return {"sentiment_score": values, _UNSCALED_COLUMN: name, _LABEL_COLUMN: _find_label_column(table, name)}
    scale = parse_scale(table.config.sentiment_scale)
    table.raise_if_invalid(
        (values < min(scale)) | (values > max(scale)),
        name,
        f"is outside --sentiment-scale {table.config.sentiment_scale}.",
    )
    return {"sentiment_score": _convert_scores(values, scale)}


def _find_label_column(table: RawTable, name: str) -> str:
    return columns.find_by_alias([other for other in table.column_names if other != name], _LABEL_NAMES) or ""


def _convert_scores(values: Float64Array, scale: tuple[float, float]) -> Float64Array:
    return values if scale == SCORE_SCALE else 1 + 4 * (values - scale[0]) / (scale[1] - scale[0])


def rescale_sentiment(frames: list[pd.DataFrame]) -> None:
    """Convert the unscaled scores of an import in place, with one scale for all columns of the same name."""
    frames_by_name = defaultdict(list)
    for rows in frames:
        if _UNSCALED_COLUMN in rows:
            frames_by_name[columns.normalize_name(rows[_UNSCALED_COLUMN].iloc[0])].append(rows)
    for group in frames_by_name.values():
        scale = _infer_scale(group)
        for rows in group:
            rows["sentiment_score"] = _convert_scores(rows["sentiment_score"].to_numpy(), scale)
            del rows[_UNSCALED_COLUMN], rows[_LABEL_COLUMN]


def _infer_scale(frames: list[pd.DataFrame]) -> tuple[float, float]:
    """Return the scale that the column's name and range determine. Raise `UserError` if it is ambiguous."""
    scores = pd.concat([rows["sentiment_score"] for rows in frames])
    minimum = scores.min()
    maximum = scores.max()
    file, name, label_name = frames[0].iloc[0][["_file", _UNSCALED_COLUMN, _LABEL_COLUMN]]
    normalized_name = columns.normalize_name(name)
    if minimum >= -1 and maximum <= 1 and (minimum < 0 or normalized_name in _SIGNED_NAMES):
        return _SIGNED_SCALE
    # `sentiment_score` is defined from 1 to 5. Under another name, 1 to 3 could be three classes.
    # Scores that all equal 1 could also be the maximum of a signed scale.
    if minimum >= 1 and maximum <= 5 and maximum > (1 if normalized_name == "sentimentscore" else 3):
        return SCORE_SCALE
    candidates = [f"{low}..{high}" for low, high in _COMMON_SCALES if low <= minimum and maximum <= high]
    examples = f", such as {' or '.join(candidates[:2])}" if candidates else ""
    source = file if len(frames) == 1 else f"{file} and {len(frames) - 1} more"
    message = (
        f"{source}: {name} ranges from {minimum:g} to {maximum:g}, which does not determine its scale. "
        f"Pass the most negative and the most positive possible score with --sentiment-scale MIN..MAX{examples}."
    )
    if len(frames) > 1:
        message += " If the files have different scales, import them separately."
    if label_name:
        message += f" If {name} is the confidence in {label_name}, pass --column 'sentiment={label_name}' instead."
    raise UserError(message)


def _read_risk(table: RawTable, name: str) -> dict[str, object]:
    values = table.read_numbers(name)
    is_outside = (values < SCORE_SCALE[0]) | (values > SCORE_SCALE[1])
    table.raise_if_invalid(
        is_outside, name, "is not a risk score from 1 to 5. Rescale the column, or rename it to ignore it."
    )
    return {"risk_score": values}


# A time of day is a placeholder if more than this many articles, and more than half of a file, have it.
_PLACEHOLDER_COUNT_THRESHOLD = 20


def read_news(table: RawTable) -> pd.DataFrame:
    """Return `news` rows. An article without a reliable time of day becomes available one day later."""
    title = table.read_texts(table.find_column("title"))
    text = table.read_texts(table.find_column("text") or table.find_column("description"))
    if not (table.has_fields("title") or table.has_fields("text") or table.has_fields("description")):
        table.require_column("title")
    url = table.read_texts(table.find_column("url"))
    rows = table.build_stream_rows(
        table.timestamps.utc,
        table.timestamps.utc + _mark_placeholder_times(table, url) * DAY,
        title=title.fillna(text.str.slice(0, 200)),
        text=text,
        source=table.read_texts(table.find_column("source")),
        url=url,
        **read_scores(table),
    )
    return rows.dropna(subset="title")


def _mark_placeholder_times(table: RawTable, url: pd.Series) -> np.ndarray:
    """Return the mask of articles whose time of day is absent or a placeholder."""
    pacific_times = convert_to_time_column(table.timestamps.utc).tz_convert("America/Los_Angeles")
    is_google_news = url.str.contains("news.google.", regex=False).to_numpy()
    is_google_placeholder = is_google_news & (pacific_times == pacific_times.normalize())
    is_placeholder = table.timestamps.is_midnight | is_google_placeholder
    time_of_day = (table.timestamps.utc - np.datetime64(0, "us")) % DAY
    distinct_times, counts = np.unique(time_of_day, return_counts=True)
    is_most_common = time_of_day == distinct_times[counts.argmax()]
    if counts.max() > max(_PLACEHOLDER_COUNT_THRESHOLD, len(table) / 2) and not is_placeholder[is_most_common].all():
        if "available_at" not in table.config.columns:
            log_info(
                f"{table.file}: most articles have the same time of day, so they become available a day later. "
                f"If that time is correct, add --column 'available_at={table.time_column}'."
            )
        is_placeholder = is_placeholder | is_most_common
    return is_placeholder


def _compute_available_at(table: RawTable) -> TimeArray:
    """Return each row's time, plus one day if the time of day is midnight or absent."""
    return table.timestamps.utc + table.timestamps.is_midnight * DAY


def read_events(table: RawTable) -> pd.DataFrame:
    """Return `events` rows. A missing description defaults to the file name."""
    name = (
        table.find_column("description")
        or table.find_column("title")
        or table.find_column("text")
        or table.find_column("name")
    )
    description = table.read_texts(name).fillna(table.file_stem.replace("_", " "))
    list_columns = {
        field: table.read_texts(table.find_column(field))
        .str.replace(r'^\["?|"?\]$', "", regex=True)
        .str.replace('", "', ",")
        for field in ("tokens", "type", "factors")
    }
    ids = _read_ids(table, description)
    return table.build_stream_rows(
        table.timestamps.utc, _compute_available_at(table), id=ids, description=description, **list_columns
    )


def read_posts(table: RawTable) -> dict[str, pd.DataFrame]:
    """Return the `posts` stream, and the `engagement` rows whose download time is known."""
    text = table.read_texts(table.require_column("text")).fillna("")
    author = table.read_texts(table.find_column("author"))
    ids = _read_ids(table, author.fillna("") + text)
    streams = {
        "posts": table.build_stream_rows(
            table.timestamps.utc, _compute_available_at(table), id=ids, author=author, text=text
        )
    }
    counts = {field: table.read_numbers(table.find_column(field)) for field in ("likes", "reposts", "replies")}
    has_counts = ~np.isnan(list(counts.values())).all(axis=0)
    collected_at = table.collected_at
    if (has_counts & np.isnat(collected_at)).any():
        log_info(
            f"{table.file}: likes and reposts are dropped, because their counts include activity after posting. "
            "To keep them, pass their download time with --collected-at."
        )
    table.raise_if_invalid(
        collected_at < table.timestamps.utc, table.time_column, "is later than the post was collected."
    )
    engagement = table.build_stream_rows(
        table.timestamps.utc, np.maximum(collected_at, _compute_available_at(table)), id=ids, **counts
    )
    return streams | {"engagement": engagement[has_counts & ~np.isnat(collected_at)]}


def _read_ids(table: RawTable, content: pd.Series) -> pd.Series:
    """Return the file's ids. A missing id is a hash of the time and `content`, so it is stable across imports."""
    ids = table.read_texts(table.find_column("id"))
    if ids.str.fullmatch(r"\d[.,]\d+E\+\d+").any():
        raise UserError(f"{table.file}: a spreadsheet rounded the ids to scientific notation. Use the original file.")
    is_missing = ids.isna()
    generated_ids = [
        hashlib.sha256(f"{time} {text}".encode()).hexdigest()[:16]
        for time, text in zip(table.timestamps.utc[is_missing], content[is_missing].tolist(), strict=True)
    ]
    return ids.fillna(pd.Series(generated_ids, ids.index[is_missing], dtype=str))
