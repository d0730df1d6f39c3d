"""Stage 2, selection: learn to select an archetype from the initial features of a horizon.

A horizon starts and ends in cash, so selection is a contextual bandit. Every archetype's return is precomputed, and
the policy gradient is an exact expectation over the archetypes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finrl_baseline.archetype.agent import ArchetypeAgent
from finrl_baseline.archetype.discovery import HorizonDemonstrations, compute_code_frequencies
from finrl_baseline.archetype.horizons import HorizonBatch
from finrl_baseline.archetype.stage_trainer import PolicyTrainer, train_policy
from finrl_baseline.checkpoints import Metrics
from tradeground_base.array_types import IndexArray

_BATCH_SIZE = 512
_RELATIVE_NOISE_STD = 0.5

BatchLoss = Callable[[IndexArray, torch.Generator], Tensor]
"""Takes the indices of a batch of horizons and a noise generator, and returns the loss."""


def train_selector(
    agent: ArchetypeAgent, demonstrations: HorizonDemonstrations, validation: HorizonBatch, resume_path: Path
) -> Metrics:
    horizons = demonstrations.horizons
    build_loss = _build_continuous_loss if agent.selector.is_continuous else _build_discrete_loss
    compute_batch_loss = build_loss(agent, horizons, demonstrations.compute_embeddings(agent.autoencoder))

    def sample_loss(rng: np.random.Generator, generator: torch.Generator) -> Tensor:
        return compute_batch_loss(rng.integers(len(horizons), size=_BATCH_SIZE), generator)

    compute_validation_return = partial(replace(agent, refiner=None).compute_mean_return, validation)
    update_count = -(-agent.config.selector_steps // _BATCH_SIZE)
    trainer = PolicyTrainer(agent.selector, sample_loss, compute_validation_return, update_count, agent.config)
    metrics = train_policy("selector", trainer, resume_path)
    embeddings = agent.selector.select_embeddings(validation, agent.autoencoder.codebook)
    frequencies = compute_code_frequencies(agent.autoencoder, embeddings)
    return metrics | {"codes_chosen": int(frequencies.count_nonzero()), "chosen_shares": frequencies.tolist()}


def compute_archetype_returns(agent: ArchetypeAgent, horizons: HorizonBatch) -> Tensor:
    """Return the ledger's return of every archetype, with shape (horizons, archetypes)."""
    model = agent.autoencoder
    chunk_returns = []
    for chunk in horizons.iterate_chunks():
        states = chunk.build_states()
        # (horizons, archetypes, steps)
        sides = torch.stack([model.decode_sides(states, code) for code in model.codebook], dim=1)
        chunk_returns.append(agent.compute_returns(chunk, sides))
    return torch.cat(chunk_returns)


def compute_selector_loss(logits: Tensor, rewards: Tensor, demonstration_codes: Tensor, alpha: float) -> Tensor:
    """Return `alpha` * cross-entropy - expected reward. `logits` and `rewards` have shape (batch, archetypes)."""
    expected_reward = (logits.softmax(dim=1) * rewards).sum(dim=1).mean()
    return alpha * functional.cross_entropy(logits, demonstration_codes) - expected_reward


def _build_discrete_loss(agent: ArchetypeAgent, horizons: HorizonBatch, embeddings: Tensor) -> BatchLoss:
    rewards = compute_archetype_returns(agent, horizons).float() / horizons.step_return_std
    features = horizons.initial_features
    codes = agent.autoencoder.find_nearest_codes(embeddings)

    def compute_batch_loss(rows: IndexArray, _: torch.Generator) -> Tensor:
        return compute_selector_loss(agent.selector(features[rows]), rewards[rows], codes[rows], agent.config.alpha)

    return compute_batch_loss


def _build_continuous_loss(agent: ArchetypeAgent, horizons: HorizonBatch, embeddings: Tensor) -> BatchLoss:
    """Continuous embeddings cannot be enumerated, so a Gaussian policy is trained by REINFORCE on antithetic pairs."""
    embedding_std = embeddings.std(dim=0).square().mean().sqrt()
    noise_std = _RELATIVE_NOISE_STD * embedding_std

    def compute_batch_loss(rows: IndexArray, generator: torch.Generator) -> Tensor:
        batch = horizons[rows]
        states = batch.build_states()
        means = agent.selector(batch.initial_features)  # (batch, embedding_size)
        noise = torch.randn(means.shape, generator=generator)
        plans = [agent.autoencoder.decode_sides(states, means + sign * noise_std * noise) for sign in (1, -1)]
        returns = agent.compute_returns(batch, torch.stack(plans, dim=1))  # (batch, 2)
        rewards = returns.float() / horizons.step_return_std
        # The gradient of this surrogate is the REINFORCE estimate for the pair.
        surrogate = ((rewards[:, :1] - rewards[:, 1:]) / 2 * noise * means / noise_std).sum(dim=1).mean()
        return agent.config.alpha * functional.mse_loss(means, embeddings[rows]) / (2 * embedding_std**2) - surrogate

    return compute_batch_loss
