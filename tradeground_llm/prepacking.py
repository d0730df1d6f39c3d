"""Replace a model's layers by inference layers for this CPU, whose weights are reordered once for their kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tradeground_base.hardware import has_bfloat16
from tradeground_base.matmul import PANEL_WIDTH
from tradeground_llm.fused_layers import is_rms_norm
from tradeground_llm.onednn_layers import OneDnnGatedMlp, OneDnnLinear, check_mkldnn_operators
from tradeground_llm.peft_internals import LoraWeights, get_lora_weights, is_adapter_layer
from tradeground_llm.simd_layers import SimdGatedMlp, SimdLinear, SimdRmsNorm, can_use_simd_kernels
from tradeground_llm.simd_self_attention import SimdSelfAttention, is_unadapted_llama_attention

_GATED_MLP_CLASS_NAMES = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "SmolLM3MLP")


class LayerClasses(NamedTuple):
    linear: Callable[[nn.Linear], nn.Module]
    gated_mlp: Callable[[Any], nn.Module]
    rms_norm: Callable[[nn.Parameter, float], nn.Module] | None = None
    attention: Callable[[Any], nn.Module] | None = None


ONEDNN_LAYERS = LayerClasses(OneDnnLinear, OneDnnGatedMlp)
SIMD_LAYERS = LayerClasses(SimdLinear, SimdGatedMlp, SimdRmsNorm, SimdSelfAttention)


class AdaptedLinear(nn.Module):
    """A prepacked linear layer with an unmerged LoRA adapter, whose later in-place updates it follows."""

    def __init__(self, base_layer: nn.Module, lora: LoraWeights) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.lora_down = _make_transposed_view(lora.down)  # (in features, rank)
        self.lora_up = _make_transposed_view(lora.up)  # (rank, out features)
        self.lora_scale = lora.scale

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])  # (rows, in features)
        outputs = self.base_layer(rows).addmm_(rows @ self.lora_down, self.lora_up, alpha=self.lora_scale)
        return outputs.view(*inputs.shape[:-1], -1)


def prepack_model_if_supported(model: Any) -> None:
    """Prepack `model` in place if it is dense, and this CPU has faster layers for its dtype."""
    # Mixture-of-experts routers access the `weight` attribute, which a prepacked layer lacks.
    if any(parameter.ndim > 2 for parameter in model.parameters()):
        return
    uses_cpu_bfloat16 = model.device.type == "cpu" and model.dtype == torch.bfloat16 and has_bfloat16(model.device)
    if uses_cpu_bfloat16 and check_mkldnn_operators(model.dtype):
        prepack_layers(model, ONEDNN_LAYERS)
    elif can_use_simd_kernels(model):
        prepack_layers(model, SIMD_LAYERS)


@torch.no_grad()
def prepack_layers(module: Any, classes: LayerClasses) -> None:
    """Replace the layers of `module` in place. It can then run only packed passes, without gradients."""
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, classes.linear(child))
        elif _is_unadapted_gated_mlp(child):
            setattr(module, name, classes.gated_mlp(child))
        elif classes.rms_norm and is_rms_norm(child) and len(child.weight) % PANEL_WIDTH == 0:
            setattr(module, name, classes.rms_norm(child.weight, child.variance_epsilon))
        elif classes.attention and is_unadapted_llama_attention(child):
            setattr(module, name, classes.attention(child))
        elif lora := get_lora_weights(child):
            setattr(module, name, AdaptedLinear(classes.linear(lora.base_layer), lora))
        elif not is_adapter_layer(child):  # other kinds of adapter read their base layer's weight
            prepack_layers(child, classes)


def _is_unadapted_gated_mlp(layer: Any) -> bool:
    if type(layer).__name__ not in _GATED_MLP_CLASS_NAMES or layer.config.hidden_act != "silu":
        return False
    is_unadapted = all(type(linear) is nn.Linear for linear in (layer.gate_proj, layer.up_proj, layer.down_proj))
    return is_unadapted and layer.up_proj.out_features % PANEL_WIDTH == 0


def _make_transposed_view(weight: nn.Parameter) -> Tensor:
    """Return a contiguous transpose that shares storage with `weight`, so it reflects later in-place updates."""
    weight.data = weight.data.T.contiguous().T
    return weight.data.T
