"""The composite reward of an LLM trader, and the process and outcome reward models (PRM and ORM)."""

from tradeground_base.package_conflicts import raise_if_package_shadowed

raise_if_package_shadowed()
