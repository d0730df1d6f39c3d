"""Benchmarks of tradeground against peer implementations: `python -m benchmarks CASE`."""
