"""The trading simulation: ledger, venues, environments, text protocol, agents and metrics."""

from tradeground_base.package_conflicts import raise_if_package_shadowed

raise_if_package_shadowed()
