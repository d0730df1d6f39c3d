"""Equivalents of RMS norms and LoRA layers that launch fewer kernels and make fewer passes over memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from tradeground_llm.peft_internals import fuse_lora_layer

# Each computes `weight * x / rms(x)`. Gemma's norms, for example, scale by `1 + weight`.
_RMS_NORM_CLASS_NAMES = {
    f"{family}RMSNorm" for family in ("Llama", "Mistral", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3")
}


class FusedRmsNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        # The kernel accumulates in float32. Autocast would also store its input and output in float32.
        with torch.autocast(inputs.device.type, enabled=False):
            return rms_norm(inputs, self.weight.shape, self.weight.to(inputs.dtype), self.epsilon)


def is_rms_norm(module: Any) -> bool:
    return type(module).__name__ in _RMS_NORM_CLASS_NAMES


def fuse_layers(module: Any) -> None:
    """Replace the layers of `module` in place. Its parameters and their names do not change."""
    for name, child in module.named_children():
        if is_rms_norm(child):
            setattr(module, name, FusedRmsNorm(child.weight, child.variance_epsilon))
        else:
            fuse_lora_layer(child)
            fuse_layers(child)
