"""Pairwise accuracy of a reward model, and of a baseline that compares only text lengths."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tradeground_base.array_types import Float64Array


def predict_from_length(
    training_length_margins: ArrayLike, training_label_margins: ArrayLike, length_margins: ArrayLike
) -> Float64Array:
    """Return margins that prefer the longer or the shorter text, whichever won more training pairs.

    A margin is the value of a pair's first item minus that of its second. All arrays have shape (pairs,).
    """
    prefers_longer = np.dot(np.sign(training_length_margins), np.sign(training_label_margins)) >= 0
    return np.asarray(length_margins, np.float64) * (1 if prefers_longer else -1)


def compute_pairwise_accuracy(
    score_margins: Float64Array, baseline_margins: Float64Array, label_margins: ArrayLike
) -> dict[str, Any]:
    """Pairs with tied labels are excluded, and a predicted margin of 0 counts as half correct."""
    label_signs = np.sign(np.asarray(label_margins))

    def grade_pairs(margins: Float64Array) -> Float64Array:
        return ((np.sign(margins) * label_signs + 1) / 2)[label_signs != 0]

    grades = grade_pairs(score_margins)
    return {
        "accuracy": float(grades.mean()),
        "standard_error": float(grades.std() / np.sqrt(len(grades))),
        "length_only_accuracy": float(grade_pairs(baseline_margins).mean()),
        "pairs": len(grades),
    }
