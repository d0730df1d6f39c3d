"""The numeric baselines against which LLM agents are compared."""

from tradeground_base.package_conflicts import raise_if_package_shadowed

raise_if_package_shadowed()
