"""Simulated markets with known ground truth: a martingale plus a planted expected return."""
