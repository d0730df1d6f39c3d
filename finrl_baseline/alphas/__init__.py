"""The 101 formulaic alphas, from bars or a book."""

from finrl_baseline.alphas.formulas import ALPHA_COUNT, MAX_LOOKBACK_ROWS
from finrl_baseline.alphas.matrix import alpha_matrix

__all__ = ["ALPHA_COUNT", "MAX_LOOKBACK_ROWS", "alpha_matrix"]
