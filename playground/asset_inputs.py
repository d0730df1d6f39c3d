"""The inputs of a network that is shared across assets: one vector per asset and decision, with the same columns.

A vector has the asset's own features, the features that belong to no asset, and cross-sectional features. Its size
does not depend on the number of assets, so a trained network also trades assets that it has never seen.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from playground.scenario import TradingScenario
from tradeground_base.array_types import Float32Array
from tradeground_base.errors import UserError
from tradeground_data.feature_types import Feature, FeatureTable
from tradeground_data.features import build_feature_matrix, get_feature_names

AssetInputs = NDArray[np.float32]
"""Shape (assets, bars + 1, inputs). Row i of an asset is available when deciding the order that bar i fills."""


class AssetInputBuilder:
    """Regroups a market's `features` by label. An asset that lacks a feature gets 0, the value of a missing one."""

    def __init__(self, scenario: TradingScenario, features: FeatureTable) -> None:
        self.scenario = scenario
        self.features = features
        self.is_eligible = scenario.is_eligible
        asset_indices = {asset: index for index, asset in enumerate(scenario.market.assets)}
        self._features_by_label: dict[str, dict[int, Feature]] = {}
        market_features: dict[str, Feature] = {}
        for feature in features:
            if feature.asset is None and scenario.asset_count > 1:
                market_features.setdefault(feature.label, feature)
            else:
                features_by_asset = self._features_by_label.setdefault(feature.label, {})
                features_by_asset.setdefault(asset_indices.get(feature.asset or "", 0), feature)

        # Each function returns shape (bars + 1, assets), or (bars + 1, 1) for a value that all assets share.
        self._column_builders: dict[str, Callable[[], Float32Array]] = {
            label: partial(self._build_own_column, label) for label in self._features_by_label
        }
        for label, feature in market_features.items():
            name = f"market {label}" if label in self._features_by_label else label
            self._column_builders[name] = partial(build_feature_matrix, (feature,))
        self._time_series_names = list(self._column_builders)
        for label in self._features_by_label:
            self._column_builders[f"cross-sectional rank of {label}"] = partial(self._build_rank_column, label)
            self._column_builders[f"cross-sectional mean of {label}"] = partial(self._build_mean_column, label)

    def list_input_names(self) -> list[str]:
        """Return the inputs to train on. A single asset has no informative cross-sectional features."""
        return list(self._column_builders) if self.scenario.asset_count > 1 else self._time_series_names

    def build_details(self) -> dict[str, Any]:
        """Return the items of a trained agent's manifest `details` that describe its inputs."""
        return {
            "inputs": get_feature_names(self.scenario.market, self.features),
            "asset_inputs": self.list_input_names(),
            "assets": self.scenario.asset_count,
        }

    def build_inputs(self, input_names: Sequence[str], agent_name: str) -> AssetInputs:
        """Return the inputs in the order of `input_names`. Raise a UserError if the market lacks one."""
        row_count, asset_count = self.is_eligible.shape
        inputs = np.empty((asset_count, row_count, len(input_names)), np.float32)
        for column, name in enumerate(input_names):
            if name not in self._column_builders:
                raise UserError(
                    f"This {agent_name} was trained with the input {name!r}, "
                    f"which {self.scenario.market.name} does not have."
                )
            inputs[:, :, column] = self._column_builders[name]().T
        return inputs

    def _build_own_column(self, label: str) -> Float32Array:
        features_by_asset = self._features_by_label[label]
        values = np.zeros(self.is_eligible.shape, np.float32)
        values[:, list(features_by_asset)] = build_feature_matrix(tuple(features_by_asset.values()))
        return values

    def _build_cross_section(self, label: str) -> pd.DataFrame:
        """Return a feature with shape (bars + 1, assets). It is NaN where it is missing or the asset is ineligible."""
        has_value = np.zeros_like(self.is_eligible)
        for asset_index, feature in self._features_by_label[label].items():
            has_value[:, asset_index] = ~np.isnan(feature.values)
        return pd.DataFrame(np.where(has_value & self.is_eligible, self._build_own_column(label), np.nan))

    def _build_rank_column(self, label: str) -> Float32Array:
        """Return the rank among the eligible assets, scaled to (-1, 1). Equal values share their mean rank."""
        cross_section = self._build_cross_section(label)
        counts = cross_section.count(axis=1).to_numpy()[:, None]
        ranks = cross_section.rank(axis=1).to_numpy()
        return np.nan_to_num((2 * ranks - counts - 1) / counts.clip(1)).astype(np.float32)

    def _build_mean_column(self, label: str) -> Float32Array:
        return self._build_cross_section(label).mean(axis=1).fillna(0).to_numpy(np.float32)[:, None]
