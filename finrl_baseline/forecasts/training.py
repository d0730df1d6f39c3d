"""`tradeground train ridge` and `train trees`: fit a model for each horizon, and keep the best on validation."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from finrl_baseline.forecasts.agent import RETURN_MARGINS, ForecastAgent, InputScaler, create_input_builder
from finrl_baseline.forecasts.config import RIDGE_KIND, TREES_KIND, ForecastConfig, TreesConfig
from finrl_baseline.forecasts.trees import TreeEnsemble
from playground.allocation import PortfolioAllocator
from playground.asset_inputs import AssetInputs
from playground.engine.backtest import run_backtest
from playground.return_labels import ForwardReturns
from playground.ridge_model import RidgeModel, select_ridge_model
from playground.scenario import TradingScenario
from playground.splits import split_into_short_episodes
from playground.trade_gate import estimate_edge, fit_trade_gate
from tradeground_base.array_types import Float32Array, Float64Array
from tradeground_base.artifacts import RUNS_DIRECTORY, ArtifactManifest, write_result
from tradeground_base.errors import UserError
from tradeground_base.output_directory import open_artifact
from tradeground_base.training_log import LogDestination, open_training_log

ModelFitter = Callable[[Float32Array, Float64Array, int], RidgeModel | TreeEnsemble]
"""Fits scores of shape (steps, assets) on inputs of shape (steps, assets, inputs), given the labels' overlap."""

_MIN_STEPS_PER_HORIZON = 20


def train_ridge(config: ForecastConfig, out: Path | None = None, root: Path = RUNS_DIRECTORY) -> Path:
    def fit_model(inputs: Float32Array, scores: Float64Array, overlap: int) -> RidgeModel:
        return select_ridge_model(inputs, scores, inputs.shape[-1], [overlap]).model

    return _train_forecast(RIDGE_KIND, fit_model, config, out, root)


def train_trees(config: TreesConfig, out: Path | None = None, root: Path = RUNS_DIRECTORY) -> Path:
    return _train_forecast(TREES_KIND, partial(TreeEnsemble.fit_rows, config=config), config, out, root)


def _train_forecast(kind: str, fit_model: ModelFitter, config: ForecastConfig, out: Path | None, root: Path) -> Path:
    split = config.build_split()
    scenario = split.training
    input_builder = create_input_builder(scenario)
    input_names = input_builder.list_input_names()
    allocator = PortfolioAllocator.from_config(config, scenario)
    manifest = ArtifactManifest.from_inputs(
        kind,
        config,
        hashes={"market": scenario.market.content_hash},
        trained_on=(scenario.data_range, split.validation.data_range),
        details=input_builder.build_details() | allocator.build_details(),
    )
    with open_artifact(manifest, [kind, scenario.market.name], out, root) as artifact:
        if artifact.is_finished:
            return artifact.directory
        inputs = input_builder.build_inputs(input_names, kind)
        validation = split_into_short_episodes(split.validation)
        validation_inputs = inputs
        if validation.market is not scenario.market:
            validation_inputs = create_input_builder(validation).build_inputs(input_names, kind)

        candidates = []
        results = []
        t_statistics = []
        horizons = sorted(set(config.horizons))
        destination = LogDestination(artifact.directory, config.report_to)
        with open_training_log(destination, f"Fitting {kind}", len(horizons)) as log:
            for model, horizon, scaler in _fit_horizons(fit_model, scenario, inputs, config):
                candidates.append(ForecastAgent(model, horizon, scaler, input_names, allocator))
                run_policy = candidates[-1].bind_inputs(validation, validation_inputs)
                results.append(run_backtest(validation, run_policy(0.0).orders))
                # The t-statistic of the edge after costs does not reward a drift of the validation period.
                t_statistics.append(estimate_edge(results[-1]).t_statistic)
                log.log_metrics(horizons.index(horizon) + 1, {"horizon": horizon, "validation_score": t_statistics[-1]})
        best_index = int(np.argmax(t_statistics))
        agent = candidates[best_index]
        result = {"horizon": agent.horizon, "validation_return": float(results[best_index].returns.mean())}
        result |= fit_trade_gate(agent.bind_policy, RETURN_MARGINS, split.validation, config)
        agent.save_model(artifact.directory)
        write_result(artifact.directory, result)
    return artifact.directory


def _fit_horizons(
    fit_model: ModelFitter, scenario: TradingScenario, inputs: AssetInputs, config: ForecastConfig
) -> Iterator[tuple[RidgeModel | TreeEnsemble, int, InputScaler]]:
    """Yield a model for each horizon that the period has enough labels for. Raise a UserError if there is none."""
    steps = np.flatnonzero(config.compute_focus_mask(scenario))
    stride = -(-len(steps) * scenario.universe_size // config.max_rows)
    steps = steps[::stride]
    bars = scenario.decision_bars[steps, None]
    # The eligible assets of each step are gathered into `universe_size` columns.
    assets = np.argsort(~scenario.is_eligible[bars[:, 0]], axis=1, kind="stable")[:, : scenario.universe_size]
    step_inputs = inputs[assets, bars]  # (steps, universe size, inputs)
    has_model = False
    for horizon in sorted(set(config.horizons)):
        scores = ForwardReturns.from_scenario(scenario, [horizon]).compute_scores(is_net=False)[steps[:, None], assets]
        has_label = ~np.isnan(scores)
        is_labelled_step = has_label.any(axis=1)
        overlap = -(-horizon // stride)
        if is_labelled_step.sum() >= _MIN_STEPS_PER_HORIZON * overlap:
            has_model = True
            scaler = InputScaler.fit_rows(step_inputs[has_label])
            scaled_inputs = scaler.scale_inputs(step_inputs[is_labelled_step])
            yield fit_model(scaled_inputs, scores[is_labelled_step], overlap), horizon, scaler
    if not has_model:
        raise UserError(
            f"A horizon needs {_MIN_STEPS_PER_HORIZON} times its length in decisions with a price change, and none of "
            f"horizons={list(config.horizons)} has that in {len(steps)} training decisions. "
            "Use a longer period, shorter horizons or a larger max_rows."
        )
