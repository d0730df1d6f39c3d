"""Download market data from external services."""
