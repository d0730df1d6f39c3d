"""A leaderboard report: its boards, a study's tuned hyperparameters and failed jobs, and unreadable runs."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tradeground.evaluation.board import Leaderboard
from tradeground.evaluation.differences import describe_board_differences
from tradeground.evaluation.frames import build_dataframe, render_board_html, render_table_html
from tradeground.evaluation.tables import DisplayTable, make_text_cell
from trajectories.runs import UnreadableRun

_REPORT_FORMAT_VERSION = 1
_SEPARATION_NOTE = "Runs that differ in market, period, episodes, costs or results version are never ranked together."


@dataclass(frozen=True)
class LeaderboardReport:
    boards: Sequence[Leaderboard]
    choices: Sequence[dict[str, Any]] = ()
    """The hyperparameters that a study selected, by agent and period."""
    failures: Sequence[dict[str, str]] = ()
    unreadable: Sequence[UnreadableRun] = ()

    def to_dataframe(self) -> pd.DataFrame:
        """Return one row per agent of each board."""
        return build_dataframe(self.boards)

    def _repr_html_(self) -> str:
        return "\n".join([*map(render_board_html, self.boards), *map(render_table_html, self.build_appendix_tables())])

    def to_json(self) -> dict[str, Any]:
        return {
            "generator": "tradeground",
            "format_version": _REPORT_FORMAT_VERSION,
            "boards": [board.to_json() for board in self.boards],
            "board_differences": list(describe_board_differences(self.boards)),
            "choices": list(self.choices),
            "failures": list(self.failures),
            "unreadable": [{"run": str(run.directory), "error": run.reason} for run in self.unreadable],
        }

    @property
    def board_names(self) -> list[str]:
        """The title of each board, followed by its backtest summary and its ID as far as needed to be unique."""
        names = [board.title for board in self.boards]
        summaries = [f"; {board.backtest_summary}" for board in self.boards]
        board_ids = [f" (board {board.first_run.board_key[1][:6]})" for board in self.boards]
        for suffixes in (summaries, board_ids):
            name_counts = Counter(names)
            names = [name + suffix * (name_counts[name] > 1) for name, suffix in zip(names, suffixes, strict=True)]
        return names

    def build_overview_tables(self) -> Iterator[DisplayTable]:
        """Yield the list of boards, if there are several."""
        if len(self.boards) > 1:
            rows = [
                [name, board.ranked_entries[0].name if board.ranked_entries else "-", _format_outcome(board)]
                for name, board in zip(self.board_names, self.boards, strict=True)
            ]
            note = " ".join([_SEPARATION_NOTE, *describe_board_differences(self.boards)])
            yield _build_text_table(f"{len(self.boards)} boards", note, ["Board", "Leader", "Verdict"], rows)

    def build_appendix_tables(self) -> Iterator[DisplayTable]:
        """Yield the tables of tuned hyperparameters, failed jobs and unreadable runs that are not empty."""
        if self.choices:
            rows = [
                [choice["agent"], choice["period"], _format_hyperparameters(choice["chosen"])]
                for choice in self.choices
            ]
            note = "Chosen on validation data, which lies apart from the test period."
            yield _build_text_table("Tuned settings", note, ["Agent", "Period", "Settings"], rows)
        if self.failures:
            rows = [[failure["job"], failure["error"]] for failure in self.failures]
            note = "A seed counts only if it finished every fold, so the boards lack these."
            yield _build_text_table("Failed jobs", note, ["Job", "Error"], rows)
        if self.unreadable:
            rows = [[str(run.directory), run.reason] for run in self.unreadable]
            note = "The boards lack these runs. Repeat the command of a damaged run to repair it."
            yield _build_text_table("Unreadable runs", note, ["Run", "Error"], rows)


def _build_text_table(title: str, note: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> DisplayTable:
    return DisplayTable("prose", title, note, header, [[make_text_cell(text) for text in row] for row in rows])


def _format_outcome(board: Leaderboard) -> str:
    if not (board.return_comparison and board.return_comparison.differences):
        return "none"
    return "wins" if board.return_comparison.winner else "cannot tell"


def _format_hyperparameters(hyperparameters: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {json.dumps(value, default=str)}" for key, value in hyperparameters.items())
