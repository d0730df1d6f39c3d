"""Supervised fine-tuning of an LLM trader. Launch `train.py` with accelerate."""

from tradeground_base.package_conflicts import raise_if_package_shadowed

raise_if_package_shadowed()
