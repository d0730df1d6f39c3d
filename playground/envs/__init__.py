"""Numeric and text environments, all of which step through `playground.engine`."""
