"""Stored runs: write, query, export and analyze them."""

from tradeground_base.package_conflicts import raise_if_package_shadowed

raise_if_package_shadowed()
