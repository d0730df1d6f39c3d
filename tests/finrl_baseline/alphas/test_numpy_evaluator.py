import numpy as np
import pytest

from finrl_baseline.alphas import alpha_matrix, program
from tradeground_base.jit import jit_kernel
from tradeground_data.source import MarketSource


@jit_kernel
def raise_compilation_error(*arguments):
    return object()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("market_spec", [f"sim:easy,bars={program.CHUNK_ROWS + 300}", "sim:book,bars=400"])
def test_compiled_alphas_equal_numpy_fallback(monkeypatch, market_spec):
    market = MarketSource(market=market_spec).load_market()
    compiled_alphas = alpha_matrix(market)
    monkeypatch.setattr(program, "execute_steps", raise_compilation_error)
    with pytest.warns(RuntimeWarning, match="fall back to NumPy"):
        numpy_alphas = alpha_matrix(market)
    assert numpy_alphas.dtype == compiled_alphas.dtype
    mismatch_fractions = np.mean(~np.isclose(compiled_alphas, numpy_alphas, rtol=0, atol=1e-5), axis=0)
    # Alphas 13 and 16 rank covariances that are often 0 but for rounding, which fused multiply-add changes.
    assert set(np.flatnonzero(mismatch_fractions) + 1) <= {13, 16}
    assert mismatch_fractions.max() < 0.03
