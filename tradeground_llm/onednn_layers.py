"""Linear layers with weights in oneDNN's layout, for bfloat16 inference on a CPU.

`nn.Linear` reorders its weight into that layout on every call. These layers reorder it once, as torch.compile does.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tradeground_llm.torch_internals import apply_gated_packed_linear, apply_packed_linear, pack_linear_weight

_TYPICAL_ROW_COUNT = 64
_PROBE_SIZE = 32
_PROBE_TOLERANCE = 0.05


class OneDnnLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.out_features = linear.out_features
        self.packed_weight = pack_linear_weight(linear.weight.detach(), _TYPICAL_ROW_COUNT)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])  # (rows, in features)
        return apply_packed_linear(rows, self.packed_weight, self.bias).view(*inputs.shape[:-1], -1)


class OneDnnGatedMlp(nn.Module):
    """Llama's SwiGLU MLP, with the activation and the gating fused into the matrix multiplications."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate = OneDnnLinear(mlp.gate_proj)
        self.up = OneDnnLinear(mlp.up_proj)
        self.down = OneDnnLinear(mlp.down_proj)

    def forward(self, inputs: Tensor) -> Tensor:
        gate = apply_packed_linear(inputs, self.gate.packed_weight, self.gate.bias, "swish")
        return self.down(apply_gated_packed_linear(inputs, gate, self.up.packed_weight, self.up.bias))


@cache
@torch.no_grad()
def check_mkldnn_operators(dtype: torch.dtype) -> bool:
    """Return whether torch's private mkldnn operators exist and compute what `nn.Linear` does."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        gate, up, down = (nn.Linear(_PROBE_SIZE, _PROBE_SIZE, dtype=dtype) for _ in range(3))
        inputs = torch.randn(1, _PROBE_SIZE, _PROBE_SIZE, dtype=dtype)
    expected = down(nn.functional.silu(gate(inputs)) * up(inputs))
    try:
        outputs = OneDnnGatedMlp(SimpleNamespace(gate_proj=gate, up_proj=up, down_proj=down))(inputs)
        return bool((outputs - expected).norm() <= _PROBE_TOLERANCE * expected.norm())
    except (AttributeError, RuntimeError, TypeError):
        return False
