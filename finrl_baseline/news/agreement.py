"""Measure a scorer's agreement with labels, and compare it with the majority-class baseline."""

import time
from typing import Any

import numpy as np
import pandas as pd

from finrl_baseline.news.config import ScorerCheckConfig
from finrl_baseline.news.encoders import DistilledScorer
from finrl_baseline.news.labels import compute_holdout_mask, read_labels
from finrl_baseline.news.scores import NEUTRAL_SCORE
from finrl_baseline.news.scoring import create_scorer, score_with_progress
from tradeground_base.array_types import Float64Array
from tradeground_base.errors import UserError


def check_scorer(config: ScorerCheckConfig) -> dict[str, Any]:
    """Return the agreement and the throughput of `config.scorer`. The score cache is bypassed."""
    rows = read_labels(config)
    scorer = create_scorer(config)
    rows = rows[compute_holdout_mask(rows, config.held_out, config.seed)]
    if isinstance(scorer, DistilledScorer):
        is_training_article = scorer.find_training_articles(rows["article"].tolist())
    else:
        is_training_article = [False] * len(rows)
    rows = rows[~np.array(is_training_article)].dropna(subset=list(scorer.aspects), how="all")
    if rows.empty:
        raise UserError(
            f"No article is left to check: {config.scorer} was trained on all of them, "
            f"or they have no label for {' or '.join(scorer.aspects)}."
        )
    rows = rows.sample(min(config.sample or len(rows), len(rows)), random_state=config.seed)

    # A warm-up call keeps model loading out of the timing.
    list(scorer.score_articles(["Loading the model is no part of its speed."]))
    start_time = time.perf_counter()
    batches = score_with_progress(scorer, rows["article"].tolist())
    results_by_index = {index: result for batch in batches for index, result in batch.items()}
    elapsed_seconds = time.perf_counter() - start_time

    results = [results_by_index[index] for index in range(len(rows))]
    scores = {
        aspect: np.array([result[aspect].value if result else np.nan for result in results])
        for aspect in scorer.aspects
    }
    return {
        "articles": len(rows),
        "failed": results.count(None),
        "left_out_as_trained_on": sum(is_training_article),
        "articles_per_second": len(rows) / elapsed_seconds,
        "agreement": compute_agreement_by_file(rows, scores),
    }


def compute_agreement_by_file(rows: pd.DataFrame, scores: dict[str, Float64Array]) -> dict[str, Any]:
    """Return the agreement for each file and aspect with labels. Each array of `scores` has shape (len(rows),)."""
    report: dict[str, Any] = {}
    for file in sorted(rows["file"].unique()):
        for aspect, aspect_scores in scores.items():
            labels = rows[aspect].to_numpy()
            is_labeled = (rows["file"] == file).to_numpy() & ~np.isnan(labels)
            if is_labeled.any():
                report.setdefault(file, {})[aspect] = compute_agreement(labels[is_labeled], aspect_scores[is_labeled])
    return report


def compute_agreement(labels: Float64Array, scores: Float64Array) -> dict[str, Any]:
    """Compare the scores (`exact`) and their signs relative to 3 (`side`). A NaN score counts as a mismatch."""
    return {
        "articles": len(labels),
        "exact": _compute_match_metrics(labels, scores),
        "side": _compute_match_metrics(np.sign(labels - NEUTRAL_SCORE), np.sign(scores - NEUTRAL_SCORE)),
    }


def _compute_match_metrics(labels: Float64Array, scores: Float64Array) -> dict[str, float | None]:
    classes, counts = np.unique(labels, return_counts=True)
    frequencies = counts / len(labels)
    accuracy = float(np.mean(labels == scores))
    chance_accuracy = float(
        sum(frequency * np.mean(scores == label) for label, frequency in zip(classes, frequencies, strict=True))
    )
    return {
        "agreement": accuracy,
        "standard_error": (accuracy * (1 - accuracy) / len(labels)) ** 0.5,
        "majority": float(max(frequencies)),
        "kappa": (accuracy - chance_accuracy) / (1 - chance_accuracy) if chance_accuracy < 1 else None,
    }
