"""Build the display tables of a leaderboard. The terminal, Markdown and HTML reports all render these tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from playground.engine.venue_specs import get_venue_spec
from tradeground.evaluation.board import Leaderboard
from tradeground.evaluation.formatting import METRIC_FORMATS, format_confidence_interval, format_metric, join_names
from tradeground.evaluation.statistics import CONFIDENCE_LEVEL, DETECTION_POWER, ConfidenceInterval, PairedDifference
from trajectories.decisions import REGIME_WINDOW_BARS
from trajectories.faithfulness.results import INTERVENTIONS, format_change_rate
from trajectories.ratings import RATING_CRITERIA

_MAIN_METRICS = (
    "edge_share",
    "total_return",
    "sharpe",
    "deflated_sharpe",
    "skill_t",
    "max_drawdown",
    "trades",
    "exposure",
)
_EXTRA_METRICS = ("profit", "annual_return", "volatility", "sortino", "calmar", "win_rate", "turnover", "costs_paid")
_SKILL_METRICS = ("skill", "skill_t", "rank_correlation", "break_even_fee")
_ATTRIBUTION_METRICS = tuple(f"attribution_{part}" for part in ("market", "style", "selection", "costs"))
_USAGE_METRICS = ("steps", "invalid_actions", "prompt_tokens", "completion_tokens", "cost", "mean_latency")
_REASONING_RATE_LABELS = {
    "consistent": "Action follows",
    "contradictory": "Contradicts",
    "grounded": "Grounded",
    "false_claims": "False claim",
}
_INTERVAL_LABEL = f"{CONFIDENCE_LEVEL:.0%} interval"
_MAX_DISPLAYED_PAIRS = 300
AgentRecord = dict[str, Any]


class TableCell(NamedTuple):
    text: str
    value: float | None = None
    """The sort key."""
    interval: ConfidenceInterval | None = None
    is_text: bool = False
    """A text cell is left-aligned and sorted alphabetically."""


@dataclass(frozen=True)
class DisplayTable:
    css_class: str
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]


def make_text_cell(text: str) -> TableCell:
    return TableCell(text, is_text=True)


def _make_metric_cell(metric: str, value: float | None, interval: ConfidenceInterval | None = None) -> TableCell:
    return TableCell(format_metric(metric, value), value, interval)


def _make_interval_cell(metric: str, interval: ConfidenceInterval | None) -> TableCell:
    return TableCell(format_confidence_interval(metric, *interval), interval[0]) if interval else TableCell("-")


def _make_number_cell(value: float | None, format_spec: str) -> TableCell:
    return TableCell("-" if value is None else format(value, format_spec), value)


def _make_rating_cell(ratings: dict[str, Any], key: str) -> TableCell:
    mean = ratings.get(key)
    return TableCell("-") if mean is None else TableCell(f"{mean:.2f} ({ratings['decisions']:,})", mean)


def _get_metric_labels(metrics: Iterable[str]) -> list[str]:
    return [METRIC_FORMATS[metric].label for metric in metrics]


def format_reference_return(board: Leaderboard) -> str:
    venue_spec = get_venue_spec(board.first_run.manifest.config["venue"])
    funding_note = ", which pays no funding," if venue_spec.pays_funding else ""
    total_return = format_metric("total_return", board.reference_equity[-1] - 1)
    return f"Unbroken buy-and-hold{funding_note} returned {total_return}."


def build_standings_table(board: Leaderboard) -> DisplayTable:
    metrics = [metric for metric in _MAIN_METRICS if metric != "edge_share" or board.is_simulated]
    if any(agent["invalid_actions"] for agent in board.agents):
        metrics.append("invalid_actions")
    rows = [
        [
            TableCell(str(agent["rank"] or "-"), agent["rank"]),
            make_text_cell(agent["name"]),
            *(_make_metric_cell(metric, agent[metric]) for metric in metrics),
            make_text_cell(", ".join(agent["notes"])),
        ]
        for agent in board.agents
    ]
    note = (
        "Means over seeds. The deflated Sharpe is the probability that the true Sharpe is above "
        f"{board.expected_max_sharpe:.2f}, the expected maximum without skill of {board.trial_count:,} trials."
        f"{_format_stream_note(board)}"
    )
    return DisplayTable("standings", "Standings", note, ["#", "Agent", *_get_metric_labels(metrics), "Notes"], rows)


def _format_stream_note(board: Leaderboard) -> str:
    """List the extra streams of the agents whose row has the note `more streams`."""
    names_by_message = defaultdict(list)
    for agent in board.agents:
        if message := agent["flags"].get("own_streams"):
            names_by_message[message].append(agent["name"])
    clauses = []
    for message, names in names_by_message.items():
        prefix = "each of " if len(names) > 1 else ""
        clauses.append(f"{prefix}{join_names(names)} {message}")
    return f" Streams that some agents lack: {'; '.join(clauses)}." if clauses else ""


def build_depth_tables(board: Leaderboard) -> Iterator[DisplayTable]:
    """Yield the edge shares by depth and the shares of correct steps, if the market has true rationales."""
    depths = sorted({depth for agent in board.agents for depth in agent.get("edge_share_by_depth", ())})
    if not depths:
        return
    rows = [
        [
            make_text_cell(agent["name"]),
            *(_make_metric_cell("edge_share", agent["edge_share_by_depth"].get(depth)) for depth in depths),
            _make_number_cell(agent.get("correct_step_share"), ".0%"),
        ]
        for agent in board.agents
    ]
    note = "Over the decisions that need this many steps. A correct step has the words of the true rationale's step."
    header = ["Agent", *(f"{depth} steps" for depth in depths), "Correct steps"]
    yield DisplayTable("metrics", "Edge share by depth", note, header, rows)


def build_faithfulness_tables(board: Leaderboard) -> Iterator[DisplayTable]:
    """Yield a table if `trajectories faithfulness` has measured any of the agents."""
    summaries = {agent["name"]: agent["faithfulness"] for agent in board.agents if agent.get("faithfulness")}
    if not summaries:
        return
    names = [name for name in INTERVENTIONS if any(summary[name]["tested"] for summary in summaries.values())]
    rows = [
        [
            make_text_cell(agent_name),
            _make_number_cell(summary["score"], ".2f"),
            *(TableCell(format_change_rate(summary[name]), summary[name]["change_rate"]) for name in names),
        ]
        for agent_name, summary in summaries.items()
    ]
    note = (
        "How often the action changes when the thinking is removed, swapped or corrupted, or a fact is flipped, with "
        "the number of decisions tested. Score pools the cases in which the thinking should change the action. "
        "Unchanged and Distractors are controls, which should be near 0%."
    )
    yield DisplayTable("metrics", "Faithfulness", note, ["Agent", "Score", *map(str.capitalize, names)], rows)


def build_comparison_tables(board: Leaderboard) -> Iterator[DisplayTable]:
    """Yield the paired differences between the leader and each other agent, by return, skill and edge share."""
    for metric, comparison in board.comparisons.items():
        if not comparison.differences:
            continue
        leader = comparison.contenders[0]
        label = METRIC_FORMATS[metric].label
        rows = [
            _build_pair_cells(metric, pair, is_better=pair.second not in comparison.contenders)
            for pair in comparison.differences
            if pair.first == leader
        ]
        note = f"Paired over the same bars, with the spread of seeds, and corrected for {len(rows) + 1} agents."
        note += f" A true difference of the detectable size would be found with {DETECTION_POWER:.0%} probability."
        header = ["Against", f"{label} difference", _INTERVAL_LABEL, "Detectable", "Reading"]
        yield DisplayTable("pairs", f"Is {leader} better by {label.lower()}?", note, header, rows)


def build_other_pairs_table(board: Leaderboard) -> DisplayTable | None:
    """Return the paired return differences that do not involve the leader, or None if there are none."""
    leader_pair_count = len(board.ranked_entries) - 1
    pairs = board.return_comparison.differences[leader_pair_count:] if board.return_comparison else []
    if not pairs:
        return None
    rows = [
        [make_text_cell(pair.first), *_build_pair_cells("total_return", pair, is_better=pair.is_significant)]
        for pair in pairs[:_MAX_DISPLAYED_PAIRS]
    ]
    note = "The intervals hold together with the leader's."
    if len(pairs) > len(rows):
        note += " JSON has the other pairs."
    header = ["Agent", "Against", "Return difference", _INTERVAL_LABEL, "Detectable", "Reading"]
    return DisplayTable("pairs", "Every other pair", note, header, rows)


def _build_pair_cells(metric: str, pair: PairedDifference, is_better: bool) -> list[TableCell]:
    if is_better:
        outcome = "better"
    elif pair.is_tie:
        outcome = "the same"
    else:
        outcome = "cannot tell"
    interval = (pair.low, pair.high)
    return [
        make_text_cell(pair.second),
        _make_metric_cell(metric, pair.difference, interval),
        _make_interval_cell(metric, interval),
        _make_metric_cell(metric, pair.detectable),
        make_text_cell(outcome),
    ]


def build_detail_tables(board: Leaderboard) -> Iterator[DisplayTable]:
    """Yield the tables that follow the standings and the comparisons."""
    yield from build_depth_tables(board)
    yield from build_faithfulness_tables(board)

    agents = board.agents
    if skill_agents := [agent for agent in agents if agent["skill"] is not None]:
        note = (
            "Skill is the summed return of timing and selection before costs, net of mean exposure. "
            "Rank correlation can disagree with profit on skewed returns, so nothing is ranked by it."
        )
        yield _build_metrics_table("Skill", note, _SKILL_METRICS, skill_agents)
        note = (
            "The four parts sum to the return. Market is the mean net exposure to the equal-weighted assets. Style is "
            "the tilt to momentum, volatility and traded value. Selection is the rest, including timing."
        )
        yield _build_metrics_table("Attribution", note, (*_ATTRIBUTION_METRICS, "total_return"), skill_agents)

    if len(board.fold_runs) > 1:
        header = [f"From {run.span.start:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for run in board.fold_runs]
        note = "Each fold starts from the starting portfolio, with agents trained and tuned on what came before it."
        yield _build_returns_table("Return by fold", note, header, agents, [agent["folds"] for agent in agents])

    if multi_seed_agents := [agent for agent in agents if len(agent["seeds"]) > 1]:
        summaries = [_summarize_seed_returns(agent) for agent in multi_seed_agents]
        note = "How much of a result is owed to the seed. An agent with one seed hides this spread."
        yield _build_returns_table("Return by seed", note, ["Worst", "Median", "Best"], multi_seed_agents, summaries)

    regime_fractions = board.regime_masks.mean()
    if regime_fractions.any():
        header = [f"{regime.capitalize()} ({fraction:.0%})" for regime, fraction in regime_fractions.items()]
        note = (
            f"Over the bars of each regime alone, with their share. The {REGIME_WINDOW_BARS} bars before a bar decide "
            "its regime, so a bear bar follows a fall, and may itself rise."
        )
        regime_returns = [agent["regimes"].values() for agent in agents]
        yield _build_returns_table("Return by regime", note, header, agents, regime_returns)

    paid_fee_rate = board.first_run.manifest.config["fee"]
    header = [f"{rate * 100:g}%" + (" (paid)" if rate == paid_fee_rate else "") for rate in board.fee_rates]
    note = "The same trades at other fees. An agent that knew of another fee might have traded otherwise."
    yield _build_returns_table("Return by fee", note, header, agents, [agent["fee_sweep"] for agent in agents])

    if board.return_comparison:
        yield _build_intervals_table(board)

    note = (
        "Profit and costs, which include any funding, are in the market's currency. "
        "Turnover is traded value over equity. A win is a bar's gain."
    )
    yield _build_metrics_table("More figures", note, _EXTRA_METRICS, agents)

    if llm_agents := [agent for agent in agents if "reasoning" in agent]:
        note = "For one seed. A batched reply's latency is its batch's."
        yield _build_metrics_table("Model usage", note, _USAGE_METRICS, llm_agents)
        yield _build_reasoning_table(llm_agents, board.rater_agreement)


def _build_returns_table(
    title: str, note: str, header: list[str], agents: list[AgentRecord], returns: Iterable[Iterable[float | None]]
) -> DisplayTable:
    rows = [
        [make_text_cell(agent["name"]), *(_make_metric_cell("total_return", value) for value in agent_returns)]
        for agent, agent_returns in zip(agents, returns, strict=True)
    ]
    return DisplayTable("returns", title, note, ["Agent", *header], rows)


def _summarize_seed_returns(agent: AgentRecord) -> list[float | None]:
    """Return the minimum, median and maximum total return. All three are None if one seed's return overflowed."""
    returns = [seed["total_return"] for seed in agent["seeds"]]
    if None in returns:
        return [None, None, None]
    return [min(returns), median(returns), max(returns)]


def _build_metrics_table(title: str, note: str, metrics: Sequence[str], agents: list[AgentRecord]) -> DisplayTable:
    rows = [
        [make_text_cell(agent["name"]), *(_make_metric_cell(metric, agent[metric]) for metric in metrics)]
        for agent in agents
    ]
    return DisplayTable("metrics", title, note, ["Agent", *_get_metric_labels(metrics)], rows)


def _build_intervals_table(board: Leaderboard) -> DisplayTable:
    metrics = list(board.agents[0]["intervals"])
    rows = [
        [
            make_text_cell(agent["name"]),
            *(_make_interval_cell(metric, agent["intervals"][metric]) for metric in metrics),
            _make_number_cell(agent["confidence_set_p"], ".3f"),
        ]
        for agent in board.agents
        if agent["rank"]
    ]
    note = "Each agent alone, over time and seeds. Under a p-value of 0.025 an agent leaves the model confidence set."
    header = ["Agent", *_get_metric_labels(metrics), "Confidence set p"]
    return DisplayTable("metrics", f"{_INTERVAL_LABEL}s", note, header, rows)


def _build_reasoning_table(llm_agents: list[AgentRecord], rater_agreement: dict[str, float | None]) -> DisplayTable:
    metrics_by_agent = {agent["name"]: agent["reasoning"] for agent in llm_agents}
    judges = sorted({judge for metrics in metrics_by_agent.values() for judge in metrics["model_labelled"]})
    has_human_ratings = any(metrics["rated_by_people"]["raters"] for metrics in metrics_by_agent.values())
    criteria = RATING_CRITERIA if has_human_ratings else ()
    rows = [
        [
            make_text_cell(name),
            _make_number_cell(metrics["scored"], ","),
            *(_make_number_cell(metrics[key], ".0%") for key in _REASONING_RATE_LABELS),
            *(_make_rating_cell(metrics["model_labelled"].get(judge, {}), "score") for judge in judges),
            *(_make_rating_cell(metrics["rated_by_people"], criterion) for criterion in criteria),
        ]
        for name, metrics in metrics_by_agent.items()
    ]
    header = [
        "Agent",
        "Scored",
        *_REASONING_RATE_LABELS.values(),
        *(f"Model-labelled by {judge}" for judge in judges),
        *(f"{criterion.capitalize()}, by people" for criterion in criteria),
    ]
    note = "An NLI model checks a sample of decisions: whether the action follows, and the thinking's claims are true."
    if not all(metrics["scored"] for metrics in metrics_by_agent.values()):
        note += " Where Scored is 0, that model was unavailable."
    if judges or criteria:
        note += " Ratings run from 1 to 5, with the number of decisions rated."
    alphas = [f"{alpha:.2f} on {criterion}" for criterion, alpha in rater_agreement.items() if alpha is not None]
    if alphas:
        note += f" Agreement between people (Krippendorff's alpha) is {' and '.join(alphas)}."
    return DisplayTable("metrics", "Reasoning", note, header, rows)
