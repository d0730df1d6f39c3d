"""The encoder, the decoder, the selector and the refiner. Only the encoder has access to a horizon's future."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from finrl_baseline.archetype.config import ArchetypeConfig
from finrl_baseline.archetype.horizons import PATH_INPUT_COUNT, HorizonBatch, HorizonScaler

SIDE_COUNT = 3
"""Short, flat and long. The class index of a side is side + 1."""
_INITIAL_NO_OVERRIDE_LOGIT = 4.0


class DemonstrationEncoder(nn.Module):
    """Maps a demonstration's states, sides and gains to an embedding of shape (batch, embedding_size)."""

    def __init__(self, config: ArchetypeConfig, state_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(state_size + SIDE_COUNT + 1, config.hidden_size, batch_first=True)
        self.head = nn.Linear(config.hidden_size, config.embedding_size)

    def forward(self, states: Tensor, sides: Tensor, gains: Tensor) -> Tensor:
        inputs = torch.cat([states, functional.one_hot(sides + 1, SIDE_COUNT), gains[..., None]], dim=2)
        outputs, _ = self.lstm(inputs)  # (batch, steps, hidden_size)
        # Mean pooling retains early trades, which the last output alone loses.
        return self.head(outputs.mean(dim=1))


class ArchetypeDecoder(nn.Module):
    """Maps states (..., steps, state_size) and embeddings (..., size) to per-step logits (..., steps, SIDE_COUNT)."""

    def __init__(self, config: ArchetypeConfig, state_size: int) -> None:
        super().__init__()
        size = config.hidden_size
        self.state = nn.Linear(state_size, size)
        self.embedding = nn.Linear(config.embedding_size, size, bias=False)
        self.head = nn.Sequential(nn.ReLU(True), nn.Linear(size, size), nn.ReLU(True), nn.Linear(size, SIDE_COUNT))

    def forward(self, states: Tensor, embeddings: Tensor) -> Tensor:
        return self.head(self.state(states) + self.embedding(embeddings).unsqueeze(-2))


class ArchetypeAutoencoder(nn.Module):
    """The VQ-VAE that discovery trains, and the input scaler."""

    def __init__(self, config: ArchetypeConfig, feature_count: int, allows_shorts: bool) -> None:
        super().__init__()
        self.min_side = -1 if allows_shorts else 0
        self.scales = HorizonScaler(feature_count)
        self.encoder = DemonstrationEncoder(config, feature_count + PATH_INPUT_COUNT)
        self.decoder = ArchetypeDecoder(config, feature_count + PATH_INPUT_COUNT)
        self.codebook = nn.Parameter(torch.zeros(config.archetypes, config.embedding_size))

    def find_nearest_codes(self, embeddings: Tensor) -> Tensor:
        """Return the index of the code nearest to each of `embeddings`, with shape (batch,)."""
        return (embeddings[:, None] - self.codebook).square().sum(dim=2).argmin(dim=1)

    @torch.no_grad()
    def decode_sides(self, states: Tensor, embeddings: Tensor) -> Tensor:
        """Return sides (..., steps) that are flat until the first non-flat argmax, and then hold that side."""
        greedy_sides = (self.decoder(states, embeddings).argmax(dim=-1) - 1).clamp(min=self.min_side)
        is_entry = (greedy_sides != 0) & (greedy_sides.abs().cumsum(dim=-1) == 1)
        return (greedy_sides * is_entry).cumsum(dim=-1)


class SelectorPolicy(nn.Module):
    """Maps a horizon's initial features to logits over the codes, or to an embedding if `is_continuous`."""

    def __init__(self, config: ArchetypeConfig, feature_count: int) -> None:
        super().__init__()
        self.is_continuous = config.embedding == "continuous"
        self.hidden = nn.Linear(feature_count, config.policy_size)
        self.head = nn.Linear(config.policy_size, config.embedding_size if self.is_continuous else config.archetypes)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.hidden(features).tanh())

    @torch.no_grad()
    def select_embeddings(self, horizons: HorizonBatch, codebook: Tensor) -> Tensor:
        """Return the greedy embeddings, with shape (horizons, embedding_size)."""
        outputs = self(horizons.initial_features)
        return outputs if self.is_continuous else codebook[outputs.argmax(dim=1)]


class RefinerPolicy(nn.Module):
    """Outputs logits for a short override, no override and a long override, with shape (horizons, steps, 3).

    As in the paper, adaptive layer normalization conditions the market state on the archetype's context.
    """

    def __init__(self, config: ArchetypeConfig, feature_count: int) -> None:
        super().__init__()
        size = config.policy_size
        self.market = nn.Sequential(
            nn.Linear(feature_count + PATH_INPUT_COUNT, size), nn.LayerNorm(size, eps=1e-5, elementwise_affine=False)
        )
        self.context = nn.Sequential(
            nn.Linear(config.embedding_size + SIDE_COUNT + 2, size), nn.ReLU(), nn.Linear(size, 2 * size)
        )
        self.head = nn.Linear(size, SIDE_COUNT)
        # The untrained refiner never overrides, so checkpoint selection can fall back to the archetypes alone.
        nn.init.zeros_(self.head.weight)
        self.head.bias.data = torch.tensor([0.0, _INITIAL_NO_OVERRIDE_LOGIT, 0.0])

    def forward(self, horizons: HorizonBatch, states: Tensor, embeddings: Tensor, base_sides: Tensor) -> Tensor:
        step_gains = horizons.compute_step_gains(base_sides)  # (horizons, steps)
        earlier_gains = functional.pad(step_gains[:, :-1], (1, 0)).cumsum(dim=1)
        remaining_fraction = torch.linspace(1, 0, horizons.step_count).expand_as(earlier_gains)
        context = [
            embeddings[:, None].expand(-1, horizons.step_count, -1),
            functional.one_hot(base_sides + 1, SIDE_COUNT),
            torch.stack([earlier_gains, remaining_fraction], dim=2),
        ]
        scale, shift = self.context(torch.cat(context, dim=2)).chunk(2, dim=2)  # (horizons, steps, policy_size)
        return self.head((self.market(states) * (1 + scale) + shift).relu())
