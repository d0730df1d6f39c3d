"""The same 101 formulas, compiled by KunQuant from its own operators.

Its predefined set has 82 alphas and ranks across stocks, so it is not comparable. It also vectorizes across stocks,
so the series is split into one segment per SIMD lane, each preceded by its look-back rows.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from KunQuant import Op, ops
from KunQuant.Driver import KunCompilerConfig
from KunQuant.jit import cfake
from KunQuant.runner import KunRunner
from KunQuant.Stage import Function

from finrl_baseline.alphas import formulas
from finrl_baseline.alphas.matrix import AlphaInputs
from finrl_baseline.alphas.operators import RANK_WINDOW
from tradeground_base.artifacts import RUNS_DIRECTORY
from tradeground_base.files import hash_files

_SIMD_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def build_alpha_runner(inputs: AlphaInputs) -> Callable[[], np.ndarray]:
    """Lay out `inputs`, and return a function that computes an array of shape (alphas, segment rows, segments)."""
    library = _load_library()
    executor = KunRunner.createSingleThreadExecutor()
    segment_length = len(inputs.close) // _SIMD_LANES
    row_indices = (
        np.arange(-formulas.MAX_LOOKBACK_ROWS, segment_length)[:, None] + segment_length * np.arange(_SIMD_LANES)
    ).clip(0)
    columns = {
        name: series[row_indices].astype(np.float32).reshape(1, *row_indices.shape)
        for name, series in inputs._asdict().items()
    }

    def compute_alphas() -> np.ndarray:
        alphas = np.empty((formulas.ALPHA_COUNT, 1, *row_indices.shape), np.float32)
        outputs = {f"alpha{number}": value for number, value in enumerate(alphas, 1)}
        KunRunner.runGraph(executor, library.getModule("alphas"), columns, 0, len(row_indices), outputs)
        return alphas[:, 0, formulas.MAX_LOOKBACK_ROWS :]

    return compute_alphas


def _load_library() -> Any:
    """Return the compiled library. Compilation is slow, so it is cached on disk."""
    version = hash_files([Path(__file__), Path(formulas.__file__)])[:8]
    cache_directory = RUNS_DIRECTORY.absolute() / "kunquant"
    name = f"alphas_{_SIMD_LANES}_{version}"
    if (library_path := cache_directory / name / f"{name}.so").exists():
        return KunRunner.Library.load(str(library_path))
    compiler_config = KunCompilerConfig(dtype="float", blocking_len=_SIMD_LANES, allow_unaligned=False)
    compiler = cfake.CppCompilerConfig()
    return cfake.compileit(
        [("alphas", _build_graph(), compiler_config)], name, compiler, tempdir=str(cache_directory), keep_files=True
    )


def _build_graph() -> Function:
    missing_methods: dict[str, Any] = {
        "__neg__": lambda x: x * -1.0,
        "__pow__": lambda x, power: ops.Pow(x, Op.ConstantOp(power)),
    }
    builder = Op.Builder()
    with builder, patch.multiple(formulas, **_OPERATORS), patch.multiple(Op.OpBase, create=True, **missing_methods):
        for number, alpha in formulas.build_formulas([*map(Op.Input, AlphaInputs._fields)]):
            Op.Output(alpha, f"alpha{number}")
    return Function(builder.ops)


def _build_select(condition: Any, *branches: Any) -> Any:
    return ops.Select(condition, *(Op.ConstantOp(value) if isinstance(value, float) else value for value in branches))


def _build_ts_rank(x: Any, window: int) -> Any:
    return ops.TsRank(x, window) * (1 / window)


_OPERATORS: dict[str, Any] = {
    "absolute": ops.Abs,
    "correlation": lambda x, y, window: ops.SetInfOrNanToValue(ops.WindowedCorrelation(x, window, y)),
    "covariance": lambda x, y, window: ops.WindowedCovariance(x, window, y),
    "decay_linear": ops.DecayLinear,
    "delay": ops.BackRef,
    "delta": lambda x, lag: x - ops.BackRef(x, lag),
    "less": lambda x, y: _build_select(x < y, 1.0, 0.0),
    "log": ops.Log,
    "maximum": ops.Max,
    "minimum": ops.Min,
    "power": ops.Pow,
    "product": ops.WindowedProduct,
    "rank": lambda x: _build_ts_rank(x, RANK_WINDOW),
    "ratio": lambda numerator, denominator: ops.SetInfOrNanToValue(numerator / denominator),
    "scale": lambda x: ops.SetInfOrNanToValue(x / ops.WindowedSum(ops.Abs(x), RANK_WINDOW)),
    "sign": ops.Sign,
    "sqrt": ops.Sqrt,
    "stddev": ops.WindowedStddev,
    "ts_argmax": ops.TsArgMax,
    "ts_argmin": ops.TsArgMin,
    "ts_max": ops.WindowedMax,
    "ts_mean": ops.WindowedAvg,
    "ts_min": ops.WindowedMin,
    "ts_rank": _build_ts_rank,
    "ts_sum": ops.WindowedSum,
    "where": _build_select,
}
