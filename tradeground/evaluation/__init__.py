"""Evaluation of stored runs: rankings, confidence intervals and leaderboard reports."""
