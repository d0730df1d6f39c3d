"""Read labeled articles from files, and select the held-out split."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from finrl_baseline.news.config import LabelsConfig
from finrl_baseline.news.scores import (
    ASPECTS,
    MAX_SCORE,
    MIN_SCORE,
    SCORE_VALUES,
    SENTIMENT_LABEL_SCORES,
    build_article_texts,
)
from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError
from tradeground_data.bars import convert_to_time_column
from tradeground_data.readers import columns
from tradeground_data.readers.config import ImportConfig
from tradeground_data.readers.files import open_tables
from tradeground_data.readers.table import RawTable, concat_chunks

_LABEL_COLUMN_NAMES = {"sentiment": ("sentimentscore", "sentiment", "label"), "risk": ("riskscore", "risk")}
_MAX_SENTENCE_FILE_BYTES = 256 << 20


def read_labels(config: LabelsConfig) -> pd.DataFrame:
    """Return one row per distinct article: file, time (NaT if undated), article, and each aspect's label or NaN."""
    import_config = ImportConfig.from_config(config)
    frames = []
    for path in config.labels:
        file_frames = [
            _extract_labeled_rows(table, config.characters).assign(file=path.name)
            for table in _read_tables(path, import_config)
        ]
        if not sum(map(len, file_frames)):
            raise UserError(f"{path} has no article with a label.")
        frames += file_frames
    return pd.concat(frames).groupby("article", sort=False, as_index=False).first()


def compute_holdout_mask(rows: pd.DataFrame, fraction: float, seed: int) -> NDArray[np.bool_]:
    """Select the latest `fraction` of each file's articles, or a random `fraction` if the file is undated.

    Splitting by time prevents leakage between articles that report the same event on the same day.
    """
    sort_keys = rows[["file", "time"]].assign(tie_breaker=np.random.default_rng(seed).random(len(rows)))
    rank_from_end = sort_keys.sort_values(["time", "tie_breaker"]).groupby("file").cumcount(ascending=False)
    file_sizes = rows.groupby("file")["file"].transform("size")
    return (rank_from_end.sort_index() < fraction * file_sizes).to_numpy()


def _read_tables(path: Path, config: ImportConfig) -> Iterator[RawTable]:
    if path.is_file() and path.name.lower().removesuffix(".gz").endswith(".txt"):
        yield _read_sentence_table(path, config)
    else:
        yield from (concat_chunks(list(chunks)) for chunks in open_tables(path, config))


def _read_sentence_table(path: Path, config: ImportConfig) -> RawTable:
    """Read lines of `sentence@label`, the format of Financial PhraseBank."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(_MAX_SENTENCE_FILE_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if len(content) > _MAX_SENTENCE_FILE_BYTES:
        raise UserError(f"{path} exceeds the limit of {_MAX_SENTENCE_FILE_BYTES >> 20} MiB uncompressed. Split it.")
    try:
        text = content.decode(config.codec)
    except UnicodeError:
        raise UserError(
            f"{path} is not valid {config.encoding} text. Pass its encoding with --encoding; "
            "Financial PhraseBank needs --encoding latin-1."
        ) from None
    numbered_lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    partitions = {line_number: line.rpartition("@") for line_number, line in numbered_lines if line.strip()}
    data = pa.table(
        {
            "title": pa.array([sentence for sentence, _, _ in partitions.values()], pa.string()),
            "label": pa.array([label for _, _, label in partitions.values()], pa.string()),
        }
    )
    return RawTable(str(path), data, np.array(list(partitions), np.int64), config)


def _extract_labeled_rows(table: RawTable, max_characters: int) -> pd.DataFrame:
    text_column = (
        table.find_column("text")
        or table.find_column("description")
        or columns.find_by_alias(table.column_names, ["sentence"])
    )
    title_column = table.find_column("title") or text_column or table.require_column("title")
    labels = {aspect: _parse_labels(table, aspect) for aspect in ASPECTS}
    time_column = table.find_column("time")
    times = table.read_timestamps(time_column).utc if time_column else np.full(len(table), "NaT", "M8[us]")
    texts = pd.DataFrame({"title": table.read_texts(title_column), "text": table.read_texts(text_column)})
    rows = pd.DataFrame(
        {"time": convert_to_time_column(times), "article": build_article_texts(texts, max_characters), **labels}
    )
    return rows[rows["article"] != ""].dropna(subset=list(ASPECTS), how="all")


def _parse_labels(table: RawTable, aspect: str) -> Float64Array:
    column = columns.find_by_alias(table.column_names, _LABEL_COLUMN_NAMES[aspect])
    if column is None:
        if not any(columns.find_by_alias(table.column_names, names) for names in _LABEL_COLUMN_NAMES.values()):
            raise UserError(f"{table.file} needs a sentiment_score, risk_score or label column. {table.column_listing}")
        return np.full(len(table), np.nan)
    word_scores = SENTIMENT_LABEL_SCORES if aspect == "sentiment" else {}
    cells = table.read_texts(column).str.lower()
    values = cells.map(word_scores).astype(float).fillna(pd.to_numeric(cells, errors="coerce")).to_numpy(np.float64)
    is_valid = np.isin(values, SCORE_VALUES)
    expected = ", ".join([f"an integer from {MIN_SCORE} to {MAX_SCORE}", *word_scores])
    table.raise_if_invalid(~is_valid & cells.notna().to_numpy(), column, f"is not a label. Expected {expected}.")
    return values
