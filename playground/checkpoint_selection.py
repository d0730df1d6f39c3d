"""The rule by which every learner selects a checkpoint from its validation scores."""

from collections.abc import Callable, Sequence

MarginTest = Callable[[int, int], bool]
"""Takes (index, best_index), and returns whether checkpoint `index` counts as tied with the best one."""


def select_checkpoint(scores: Sequence[float], is_within_margin: MarginTest | None = None) -> int:
    """Return the index of the highest of the chronological `scores`. A tie goes to the latest checkpoint."""
    best_index = max(reversed(range(len(scores))), key=scores.__getitem__)
    if is_within_margin is not None:
        for index in reversed(range(best_index + 1, len(scores))):
            if is_within_margin(index, best_index):
                return index
    return best_index
