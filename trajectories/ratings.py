"""Ratings of a run's thinking by people or by an LLM judge, and the blind CSV sheet on which people rate it.

Ratings are stored in the run directory, and do not affect the run's metrics.
"""

import csv
import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field, ValidationError

from tradeground_base.config import BaseConfig
from tradeground_base.errors import DamagedFileError, UserError
from tradeground_base.files import hash_json, lock_directory, write_json
from tradeground_base.migrations import StoredFormat
from tradeground_data.readers.config import ParseConfig
from trajectories.runs import Run
from trajectories.spreadsheets import write_csv

RATINGS_FILE = "ratings.json"
RATINGS_FORMAT = StoredFormat()
RATING_CRITERIA = ("coherence", "completeness")
RaterType = Literal["people", "models"]
StepScores = dict[int, dict[str, Annotated[int, Field(ge=1, le=5)]]]
"""Keyed by step index, then by criterion."""


class RunRatings(BaseConfig):
    """The contents of `ratings.json`, keyed by rater name."""

    format_version: int = RATINGS_FORMAT.version
    people: dict[str, StepScores] = Field({})
    models: dict[str, StepScores] = Field({})


def read_ratings(run: Run) -> RunRatings:
    path = run.folder / RATINGS_FILE
    try:
        return RunRatings.model_validate(RATINGS_FORMAT.read_file(path)) if path.exists() else RunRatings()
    except ValidationError as error:
        raise DamagedFileError(path, error.errors()[0]["msg"]) from None


def add_ratings(run: Run, rater_type: RaterType, rater: str, step_scores: Mapping[int, dict[str, int]]) -> None:
    """Store `step_scores`. They replace the rater's earlier scores for the same step and criterion."""
    with lock_directory(run.folder):
        ratings = read_ratings(run).model_dump()
        for step, scores in step_scores.items():
            ratings[rater_type].setdefault(rater, {}).setdefault(step, {}).update(scores)
        write_json(run.folder / RATINGS_FILE, ratings)


def build_ratings_table(runs: list[Run], rater_type: RaterType) -> pd.DataFrame:
    """Return one row per score. `item` identifies the rated decision."""
    rows = [
        (f"{run.folder} {step}", rater, criterion, score)
        for run in runs
        for rater, step_scores in getattr(read_ratings(run), rater_type).items()
        for step, scores in step_scores.items()
        for criterion, score in scores.items()
    ]
    return pd.DataFrame(rows, columns=["item", "rater", "criterion", "score"])


def compute_rater_agreement(ratings: pd.DataFrame) -> dict[str, float | None]:
    """Return Krippendorff's ordinal alpha for each criterion: 1 is perfect agreement, and 0 is chance level."""
    return {name: _compute_krippendorff_alpha(ratings[ratings["criterion"] == name]) for name in RATING_CRITERIA}


def _compute_krippendorff_alpha(ratings: pd.DataFrame) -> float | None:
    pairable_ratings = ratings[ratings.duplicated("item", keep=False)]
    if pairable_ratings["score"].nunique() < 2:
        return None
    ranks = pairable_ratings["score"].rank()  # the ordinal distance of two scores is the distance of their mean ranks
    item_statistics = ranks.groupby(pairable_ratings["item"]).agg(["var", "size"])
    within_item_variance = np.average(item_statistics["var"], weights=item_statistics["size"])
    return float(1 - within_item_variance / ranks.var())


def sample_thinking(run: Run, sample_size: int) -> pd.DataFrame:
    """Return a seeded random sample of decisions, indexed by step.

    Runs of equal length yield the same steps, and a larger sample contains every smaller one.
    """
    step_indices = np.sort(np.random.default_rng(0).permutation(run.result["steps"])[:sample_size])
    return run.read_step_rows(step_indices, ["observations", "thinking", "action"]).fillna({"thinking": ""})


def require_llm_runs(runs: list[Run]) -> list[Run]:
    """Return the LLM runs among `runs`. Raise UserError if there are none."""
    llm_runs = [run for run in runs if run.is_llm]
    if not llm_runs:
        raise UserError(f"None of the {len(runs)} runs has an LLM agent, so there is no thinking to rate.")
    return llm_runs


RATING_INSTRUCTIONS = """\
Give each row two whole numbers from 1 (poor) to 5 (excellent), or leave it empty. Do not guess what the market did.
coherence: the steps of the thinking follow from each other, and the action follows from them.
completeness: the thinking weighs what matters in the observations."""
_MAX_CELL_CHARS = 30_000  # Excel's limit is 32,767
_MAX_SHEET_BYTES = 200 * 2**20
_SCORE_PATTERN = re.compile(r"([1-5])(?:[.,]0*)?")


def write_rating_sheet(runs: Sequence[Run], path: Path, sample_size: int) -> int:
    """Write `sample_size` decisions of each run, and return the row count.

    The sheet omits the agent, time and outcome. Sorting by the hashed item IDs shuffles its rows.
    """
    if path.exists():
        raise UserError(f"The output path {path} already exists, and is never overwritten.")
    empty_scores = [""] * len(RATING_CRITERIA)
    rows = {}
    for run in runs:
        sample = sample_thinking(run, sample_size)
        for item_id, texts in zip(_compute_item_ids(run, sample.index), sample.itertuples(index=False), strict=True):
            rows[item_id] = [item_id, *(text[:_MAX_CELL_CHARS] for text in texts), *empty_scores]
    write_csv(path, ["item", "observations", "thinking", "action", *RATING_CRITERIA], sorted(rows.values()))
    return len(rows)


def import_rating_sheet(runs: Sequence[Run], path: Path, rater: str, encoding: str = "utf-8") -> int:
    """Store the sheet's scores, and return the number of rated items. Nothing is stored if any row is invalid."""
    scores_by_item: dict[str, dict[str, int]] = {}
    first_row_numbers: dict[str, int] = {}
    for row_number, item_id, scores in _parse_rated_rows(path, encoding):
        first_row_number = first_row_numbers.setdefault(item_id, row_number)
        if scores_by_item.setdefault(item_id, scores) != scores:
            raise UserError(f"{path}, row {row_number}: row {first_row_number} gives {item_id} different scores.")
    if not scores_by_item:
        raise UserError(f"{path} has no scores yet. Fill in the columns {' and '.join(RATING_CRITERIA)}.")

    scores_by_run: defaultdict[int, StepScores] = defaultdict(dict)
    unmatched_row_numbers = dict(first_row_numbers)
    for run_index, run in enumerate(runs):
        for step, item_id in enumerate(_compute_item_ids(run, range(run.result["steps"]))):
            if item_id in scores_by_item:
                scores_by_run[run_index][step] = scores_by_item[item_id]
                unmatched_row_numbers.pop(item_id, None)
    if unmatched_row_numbers:
        item_id, row_number = next(iter(unmatched_row_numbers.items()))
        raise UserError(
            f"{path}, row {row_number}: {item_id[:40]!r} is in none of these runs. "
            "Pass the runs that the sheet was written from."
        )
    for run_index, step_scores in scores_by_run.items():
        add_ratings(runs[run_index], "people", rater, step_scores)
    return len(scores_by_item)


def _compute_item_ids(run: Run, step_indices: Sequence[int]) -> Iterator[str]:
    """The IDs do not depend on the run's path. The `item-` prefix stops a spreadsheet from parsing them as numbers."""
    run_hash = hash_json([run.manifest.identity, run.result])
    for step in step_indices:
        digest = hashlib.sha256(f"{run_hash} {step}".encode()).hexdigest()
        yield f"item-{digest[:16]}"


def _parse_rated_rows(path: Path, encoding: str) -> Iterator[tuple[int, str, dict[str, int]]]:
    """Yield (row number, item ID, scores) for each row with a score. The header is row 1, as in a spreadsheet."""
    header, *rows = _read_sheet_rows(path, encoding)
    for row_number, cells in enumerate(rows, 2):
        row = dict(zip(header, map(str.strip, cells), strict=False))
        scores = {}
        for criterion in RATING_CRITERIA:
            text = row.get(criterion)
            if not text:
                continue
            match = _SCORE_PATTERN.fullmatch(text)
            if not match:
                raise UserError(f"{path}, row {row_number}: {criterion} is {text[:40]!r}, not an integer from 1 to 5.")
            scores[criterion] = int(match[1])
        if scores:
            yield row_number, row.get("item", ""), scores


def _read_sheet_rows(path: Path, encoding: str) -> list[list[str]]:
    """Return the header and the rows. The separator is a comma, a semicolon or a tab."""
    if path.stat().st_size > _MAX_SHEET_BYTES:
        raise UserError(f"{path} exceeds the limit of {_MAX_SHEET_BYTES // 2**20} MB for a rating sheet.")
    try:
        text = path.read_bytes().decode(ParseConfig.parse_values({"encoding": encoding}).codec)
    except UnicodeError:
        raise UserError(
            f"{path} is not valid {encoding} text. Pass its encoding with --encoding, such as cp1252 or utf-16."
        ) from None
    text = re.sub(r"\Asep=.\r?\n", "", text).lstrip("\r\n")  # Excel's optional separator line
    header_line = re.split(r"[\r\n]", text, maxsplit=1)[0]
    separator = max(",;\t", key=header_line.count)
    try:
        header, *rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)) or [[]]
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file: {error}.") from None
    header = [title.strip().lower() for title in header]
    for column in ("item", *RATING_CRITERIA):
        if header.count(column) != 1:
            raise UserError(f"{path} needs one column named {column!r}. Save the filled sheet as CSV, with its header.")
    return [header, *rows]
