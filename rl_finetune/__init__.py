"""GRPO and PPO for language models, with rollouts in the playground."""

from tradeground_base.package_conflicts import raise_if_package_shadowed

raise_if_package_shadowed()
