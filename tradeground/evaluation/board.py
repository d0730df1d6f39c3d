"""A leaderboard: comparable agents ranked by total return, with the statistical uncertainty of the ranking."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tradeground.evaluation.config import ReportConfig
from tradeground.evaluation.deflated_sharpe import compute_deflated_sharpe, compute_expected_max_sharpe, count_trials
from tradeground.evaluation.entries import (
    LeaderboardEntry,
    build_regime_masks,
    compute_fee_sweep,
    compute_fold_returns,
    compute_regime_returns,
    group_runs,
)
from tradeground.evaluation.flags import classify_paper_trading, compute_flags, format_notes
from tradeground.evaluation.formatting import format_verdict
from tradeground.evaluation.reasoning_metrics import compute_reasoning_metrics
from tradeground.evaluation.statistics import (
    AgentComparison,
    ConfidenceInterval,
    compare_agents,
    compute_sharpe_intervals,
)
from tradeground_base.array_types import Float64Array
from tradeground_data.bars import compute_median_interval, convert_to_time_array, format_interval
from trajectories.faithfulness.results import summarize_faithfulness
from trajectories.ratings import build_ratings_table, compute_rater_agreement
from trajectories.runs import Run

VERDICT_COUNT = 2
"""The verdicts on return and on skill share one error rate."""


@dataclass(frozen=True)
class Leaderboard:
    entries: Sequence[LeaderboardEntry]
    """In descending order of total return, with the unranked entries last."""
    report_config: ReportConfig
    trial_count: int

    @classmethod
    def from_entries(
        cls, entries: Sequence[LeaderboardEntry], report_config: ReportConfig, other_runs: Sequence[Run] = ()
    ) -> "Leaderboard":
        """Rank `entries`. `other_runs` count only as trials in the deflated Sharpe ratio."""
        entries = [replace(entry, risk_free=report_config.risk_free) for entry in entries]
        entries.sort(key=lambda entry: (not entry.is_ranked, -entry.log_growth, entry.name))
        trial_runs = [*other_runs, *(run for entry in entries for run in entry.runs)]
        trial_count = report_config.trials or count_trials(entries[0].seeds[0], trial_runs)
        return cls(entries, report_config, trial_count)

    @property
    def first_run(self) -> Run:
        """A run that supplies the config values that the whole board shares."""
        return self.entries[0].first_run

    @property
    def fold_runs(self) -> Sequence[Run]:
        """One run per fold, from the first seed of the first entry."""
        return self.entries[0].seeds[0]

    @property
    def is_simulated(self) -> bool:
        return bool(self.first_run.result["simulated"])

    @property
    def title(self) -> str:
        data_range = self.first_run.span
        if self.is_simulated:
            title = f"{data_range.market}, seed {data_range.simulator_seed} (simulated)"
        else:
            end = self.fold_runs[-1].span.end
            title = f"{data_range.market}, {data_range.start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC"
            title = title.replace(" 00:00", "")
        return title + self.first_run.version_label

    @property
    def backtest_summary(self) -> str:
        """The period length, venue and costs in one line. The JSON key is `terms`."""
        config = self.first_run.manifest.config
        fold_count = len(self.fold_runs)
        close_times = convert_to_time_array(self.entries[0].market_bars["time"])
        bar_length = f" of {format_interval(compute_median_interval(close_times))}" if len(close_times) > 1 else ""
        decision_intervals = {entry.first_run.manifest.config["decide_every"] for entry in self.entries}

        parts = [f"{len(close_times):,} bars{bar_length}"]
        if fold_count > 1:
            parts.append(f"{fold_count} walk-forward folds")
        if config["episodes"] > 1:
            parts.append(f"{config['episodes']} episodes" + (" in each" if fold_count > 1 else ""))
        if len(decision_intervals) == 1 and decision_intervals != {1}:
            parts.append(f"a decision every {config['decide_every']} bars")
        parts.append(f"{config['venue']} venue")
        parts.append(f"fee {config['fee'] * 100:g}%")
        if config["slippage"]:
            parts.append(f"slippage {config['slippage'] * 100:g}%")
        if self.report_config.risk_free:
            parts.append(f"risk-free rate {self.report_config.risk_free * 100:g}%")
        return ", ".join(parts)

    @property
    def reference_equity(self) -> Float64Array:
        """Buy-and-hold equity as a multiple of the initial equity, shape (bars,)."""
        return self.entries[0].reference_equity

    @property
    def ranked_entries(self) -> list[LeaderboardEntry]:
        return [entry for entry in self.entries if entry.is_ranked]

    @cached_property
    def return_comparison(self) -> AgentComparison | None:
        return compare_agents(
            {entry.name: entry.bar_returns for entry in self.ranked_entries}, verdict_count=VERDICT_COUNT
        )

    @cached_property
    def skill_comparison(self) -> AgentComparison | None:
        return compare_agents(self._collect_defined_columns("skill"), is_compounded=False, verdict_count=VERDICT_COUNT)

    @cached_property
    def edge_comparison(self) -> AgentComparison | None:
        return compare_agents(self._collect_defined_columns("edge_share"), is_compounded=False)

    @property
    def comparisons(self) -> dict[str, AgentComparison]:
        """The comparisons that exist for this board, by metric."""
        comparisons = {
            "total_return": self.return_comparison,
            "skill": self.skill_comparison,
            "edge_share": self.edge_comparison,
        }
        return {metric: comparison for metric, comparison in comparisons.items() if comparison}

    def _collect_defined_columns(self, column: str) -> dict[str, Float64Array]:
        columns = {entry.name: entry.get_bar_column(column) for entry in self.ranked_entries}
        return {name: values for name, values in columns.items() if np.isfinite(values).all()}

    @property
    def verdict(self) -> str:
        return format_verdict(self.return_comparison, len(self.ranked_entries), "total_return")

    @property
    def skill_verdict(self) -> str | None:
        return self._format_optional_verdict("skill")

    @property
    def edge_verdict(self) -> str | None:
        return self._format_optional_verdict("edge_share")

    def _format_optional_verdict(self, metric: str) -> str | None:
        comparison = self.comparisons.get(metric)
        if not (comparison and comparison.differences):
            return None
        return format_verdict(comparison, len(comparison.intervals), metric)

    @property
    def expected_max_sharpe(self) -> float:
        """The annualized threshold of the deflated Sharpe ratio. The JSON key is `lucky_sharpe`."""
        bars_per_year: float = self.first_run.manifest.details["bars_per_year"]
        return compute_expected_max_sharpe(self.trial_count, len(self.reference_equity)) * math.sqrt(bars_per_year)

    @property
    def fee_rates(self) -> list[float]:
        """The rates of the fee sweep, including the rate that the runs paid."""
        return sorted({*self.report_config.fee_sweep, self.first_run.manifest.config["fee"]})

    @cached_property
    def regime_masks(self) -> pd.DataFrame:
        return build_regime_masks(self.entries[0])

    @cached_property
    def rater_agreement(self) -> dict[str, float | None]:
        runs = [run for entry in self.entries for run in entry.runs]
        return compute_rater_agreement(build_ratings_table(runs, "people"))

    @cached_property
    def agents(self) -> list[dict[str, Any]]:
        """One JSON-serializable record per entry. Every report format is written from these records."""
        bars_per_year = self.first_run.manifest.details["bars_per_year"]
        excess_returns = {entry.name: entry.excess_returns for entry in self.ranked_entries}
        sharpe_intervals = compute_sharpe_intervals(excess_returns, bars_per_year)
        return [
            self._build_agent_record(rank, entry, sharpe_intervals.get(entry.name))
            for rank, entry in enumerate(self.entries, 1)
        ]

    def _build_agent_record(
        self, rank: int, entry: LeaderboardEntry, sharpe_interval: ConfidenceInterval | None
    ) -> dict[str, Any]:
        flags = compute_flags(entry, self.entries, self.report_config.cutoffs)
        seed_probabilities = [compute_deflated_sharpe(returns, self.trial_count) for returns in entry.excess_returns]
        deflated_sharpes = [probability for probability in seed_probabilities if probability is not None]
        intervals = {metric: comparison.intervals.get(entry.name) for metric, comparison in self.comparisons.items()}
        paper_trading = classify_paper_trading(entry, self.report_config.cutoffs)
        return {
            "name": entry.name,
            "rank": rank if entry.is_ranked else None,
            **entry.mean_metrics,
            "deflated_sharpe": float(np.mean(deflated_sharpes)) if deflated_sharpes else None,
            "intervals": intervals | {"sharpe": sharpe_interval},
            "confidence_set_p": self.return_comparison.p_values.get(entry.name) if self.return_comparison else None,
            "flags": flags,
            "notes": format_notes(entry, flags, paper_trading),
            "paper_trading": paper_trading,
            "submission": entry.first_run.submission or None,
            "regimes": compute_regime_returns(entry, self.regime_masks),
            "fee_sweep": compute_fee_sweep(entry, self.fee_rates),
            "folds": compute_fold_returns(entry),
            **({"faithfulness": summarize_faithfulness(entry.runs)} if entry.first_run.is_llm else {}),
            **({"reasoning": compute_reasoning_metrics(entry)} if entry.first_run.is_llm else {}),
            "seeds": entry.seed_metrics,
            "runs": [str(run.folder) for run in entry.runs],
        }

    def to_dataframe(self) -> pd.DataFrame:
        """Return one row per agent, in the order of the standings."""
        from tradeground.evaluation.frames import build_dataframe  # that module imports this one

        return build_dataframe([self])

    def _repr_html_(self) -> str:
        from tradeground.evaluation.frames import render_board_html

        return render_board_html(self)

    def to_json(self) -> dict[str, Any]:
        by_return = self.return_comparison
        by_skill = self.skill_comparison
        by_edge = self.edge_comparison
        return {
            "id": self.first_run.board_key[1][:12],
            "scored_rows": self.first_run.scored_rows,
            "market": self.title,
            "terms": self.backtest_summary,
            "simulated": self.is_simulated,
            "results_version": self.first_run.manifest.results_version,
            "verdict": self.verdict,
            "winner": by_return.winner if by_return else None,
            "contenders": by_return.contenders if by_return else [entry.name for entry in self.ranked_entries],
            "skill_verdict": self.skill_verdict,
            "skill_winner": by_skill.winner if by_skill else None,
            "edge_verdict": self.edge_verdict,
            "edge_winner": by_edge.winner if by_edge else None,
            "agents": self.agents,
            "unbroken_buy_and_hold": float(self.reference_equity[-1] - 1),
            "differences": [asdict(pair) for pair in by_return.differences] if by_return else [],
            "skill_differences": [asdict(pair) for pair in by_skill.differences] if by_skill else [],
            "edge_differences": [asdict(pair) for pair in by_edge.differences] if by_edge else [],
            "trials": self.trial_count,
            "lucky_sharpe": self.expected_max_sharpe,
            "risk_free": self.report_config.risk_free,
            "fees": self.fee_rates,
            "folds": [{key: run.manifest.details["span"][key] for key in ("start", "end")} for run in self.fold_runs],
            "regime_bars": self.regime_masks.sum().to_dict(),
            "rater_agreement": self.rater_agreement,
        }


def build_boards(
    runs: Sequence[Run], report_config: ReportConfig | None = None, other_runs: Sequence[Run] = ()
) -> list[Leaderboard]:
    """Group `runs` into boards of equal data, period, episodes, costs and results version.

    Boards of the current results version come first, in descending order of size.
    """
    groups = group_runs(runs)
    groups.sort(key=lambda entries: (not entries[0].first_run.manifest.is_current, -len(entries)))
    return [
        Leaderboard.from_entries(entries, report_config or ReportConfig(), [*other_runs, *runs]) for entries in groups
    ]
