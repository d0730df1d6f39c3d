import math

import numpy as np
import pytest
import torch

from finrl_baseline.archetype.config import ArchetypeConfig
from finrl_baseline.archetype.discovery import quantize_embeddings, reset_dead_codes
from finrl_baseline.archetype.networks import ArchetypeAutoencoder
from finrl_baseline.archetype.refinement import compute_imitation_labels, compute_refiner_loss, compute_regret_rewards
from finrl_baseline.archetype.selection import compute_selector_loss


def make_autoencoder(*codes):
    model = ArchetypeAutoencoder(ArchetypeConfig(archetypes=len(codes), embedding_size=1), 1, True)
    model.codebook.data = torch.tensor(codes)[:, None]
    return model


def test_quantization_gradients_for_codebook_and_encoder():
    model = make_autoencoder(0.0, 5.0)
    embedding = torch.tensor([[3.0]], requires_grad=True)
    code, loss = quantize_embeddings(model, embedding, 0.25)
    (loss + 10 * code.sum()).backward()
    assert (code.item(), loss.item()) == (5, 4 + 0.25 * 4)
    assert model.codebook.grad.tolist() == [[0], [2 * 2]]
    assert embedding.grad.item() == 10 - 0.25 * 2 * 2


def test_dead_code_is_reset_to_an_embedding():
    model = make_autoencoder(0.0, 99.0)
    reset_dead_codes(model, torch.ones(10, 1), np.random.default_rng(0))
    assert model.codebook.tolist() == [[0], [1]]


def test_selector_loss_is_cross_entropy_minus_expected_reward():
    logits = torch.tensor([[0.25, 0.75]]).log()
    rewards = torch.tensor([[8.0, -4.0]])
    assert compute_selector_loss(logits, rewards, torch.tensor([0]), 2).item() == pytest.approx(
        2 * math.log(4) - (2 - 3)
    )


def test_refiner_reward_is_gain_minus_regret():
    assert compute_regret_rewards(torch.tensor([[[-2.0, 1.0], [4.0, 0.0]]]), 0.5).tolist() == [[[-5, -0.5], [4, -2]]]


def test_imitation_labels_are_five_best_positive_overrides():
    long_gains = torch.tensor([[6.0, 1, -9, 5, 4, 3, 2], [1, 0, 0, 0, 0, 0, 0]])
    signals = compute_imitation_labels(torch.stack([-long_gains, long_gains], dim=2)) - 1
    assert signals.tolist() == [[1, 0, -1, 1, 1, 1, 0], [1, 0, 0, 0, 0, 0, 0]]


def test_refiner_loss_counts_only_first_allowed_override():
    probabilities = torch.tensor([[[0.1, 0.6, 0.3], [0.8, 0.1, 0.1], [0.5, 0.25, 0.25]]])
    gains = torch.tensor([[[-1.0, 2.0], [0.0, 0.0], [4.0, -4.0]]])
    is_allowed = torch.tensor([[True, False, True]])
    expected = (0.1 * -1 + 0.3 * 2) + 0.6 * (0.5 * 4 + 0.25 * -4)
    imitation = -(math.log(0.3) + math.log(0.5)) / 2
    assert compute_refiner_loss(probabilities.log(), gains, is_allowed, 0, 3).item() == pytest.approx(
        3 * imitation - expected
    )
