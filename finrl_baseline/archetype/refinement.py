"""Stage 3, refinement: learn whether and when to override the selected archetype.

The refiner's episode ends at its first override, so a horizon has only 2h + 1 outcomes. The ledger evaluates all of
them, and the loss uses the exact expected reward. The paper samples one outcome.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finrl_baseline.archetype.agent import ArchetypeAgent, compute_override_mask
from finrl_baseline.archetype.horizons import HorizonBatch
from finrl_baseline.archetype.stage_trainer import PolicyTrainer, train_policy
from finrl_baseline.checkpoints import Metrics

_IMITATED_OVERRIDE_COUNT = 5
_BATCH_SIZE = 16
_SHORT_CLASS = 0
_NO_OVERRIDE_CLASS = 1
_LONG_CLASS = 2


def train_refiner(
    agent: ArchetypeAgent, training: HorizonBatch, validation: HorizonBatch, resume_path: Path
) -> Metrics:
    config = agent.config
    refiner = agent.refiner
    assert refiner is not None
    unrefined_agent = replace(agent, refiner=None)
    beta1 = config.get_beta1(*training.scenario.market.assets)

    def sample_loss(rng: np.random.Generator, _: torch.Generator) -> Tensor:
        batch = training[rng.integers(len(training), size=_BATCH_SIZE)]
        plans = unrefined_agent.plan_horizons(batch)
        gains = compute_override_gains(agent, batch, plans.base_sides).float() / batch.step_return_std
        logits = refiner(batch, batch.build_states(), plans.embeddings, plans.base_sides)
        return compute_refiner_loss(logits, gains, compute_override_mask(plans.base_sides), beta1, config.beta2)

    update_count = -(-config.refiner_steps // (_BATCH_SIZE * config.horizon))
    trainer = PolicyTrainer(refiner, sample_loss, partial(agent.compute_mean_return, validation), update_count, config)
    # The untrained refiner never overrides. It is selected unless a trained one scores higher.
    metrics = train_policy("refiner", trainer, resume_path, include_untrained=True)
    plans = agent.plan_horizons(validation)
    is_overridden = (plans.sides != plans.base_sides).any(dim=1)
    return metrics | {"overridden_share": float(is_overridden.double().mean())}


def compute_override_gains(agent: ArchetypeAgent, horizons: HorizonBatch, base_sides: Tensor) -> Tensor:
    """Return R - R_base for the short and the long override at each step, with shape (horizons, steps, 2)."""
    base_sides = base_sides.to(torch.int8)
    plans = agent.override_rule.enumerate_overrides(base_sides)  # (horizons, 2 * steps, steps)
    base_returns = agent.compute_returns(horizons, base_sides[:, None])
    # About half of the overrides equal the base plan. Their gain is 0, so they are not evaluated.
    rows, override_indices = (plans != base_sides[:, None]).any(dim=2).nonzero(as_tuple=True)
    gains = torch.zeros(plans.shape[:2], dtype=torch.float64)
    returns = agent.compute_returns(horizons[rows.numpy()], plans[rows, override_indices, None])
    gains[rows, override_indices] = (returns - base_returns[rows])[:, 0]
    return gains.unflatten(1, (-1, 2))


def compute_regret_rewards(gains: Tensor, beta1: float) -> Tensor:
    """Return (R - R_base) + beta1 * (R - R_best) for each override. The reward of never overriding is 0."""
    return gains + beta1 * (gains - gains.amax(dim=(1, 2), keepdim=True))


def compute_imitation_labels(gains: Tensor) -> Tensor:
    """Return classes of shape (horizons, steps): the five best overrides with a positive gain, else no override."""
    best_gains, is_long = gains.max(dim=2)
    top_steps = best_gains.topk(min(_IMITATED_OVERRIDE_COUNT, best_gains.shape[1])).indices
    is_top = torch.zeros_like(best_gains, dtype=torch.bool).scatter(1, top_steps, True)
    override_classes = torch.where(is_long == 1, _LONG_CLASS, _SHORT_CLASS)
    return torch.where(is_top & (best_gains > 0), override_classes, _NO_OVERRIDE_CLASS)


def compute_refiner_loss(logits: Tensor, gains: Tensor, is_allowed: Tensor, beta1: float, beta2: float) -> Tensor:
    """Return `beta2` * imitation loss - expected reward. `is_allowed` has shape (horizons, steps)."""
    log_probs = logits.log_softmax(dim=2)  # (horizons, steps, 3)
    no_override_log_probs = log_probs[..., _NO_OVERRIDE_CLASS] * is_allowed
    # The probability of no override before each step.
    survival_probs = (no_override_log_probs.cumsum(dim=1) - no_override_log_probs).exp()
    override_probs = log_probs[..., [_SHORT_CLASS, _LONG_CLASS]].exp()
    step_rewards = (override_probs * compute_regret_rewards(gains, beta1)).sum(dim=2)
    expected_reward = (survival_probs * is_allowed * step_rewards).sum(dim=1).mean()
    imitation_loss = functional.nll_loss(log_probs[is_allowed], compute_imitation_labels(gains)[is_allowed])
    return beta2 * imitation_loss - expected_reward
