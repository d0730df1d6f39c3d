"""Accessors for the parts of a transformers model that differ between architectures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel


def find_text_decoder(model: Any) -> tuple[str, Any]:
    """Return the name and module of the language model without its head and its vision or audio towers.

    `model` may be wrapped by PEFT or DistributedDataParallel.
    """
    submodels = [(name, module) for name, module in model.named_modules() if isinstance(module, PreTrainedModel)]
    embeddings = submodels[0][1].get_input_embeddings()
    return next((name, module) for name, module in reversed(submodels) if embeddings in module.modules())


def get_text_config(model: Any) -> Any:
    return find_text_decoder(model)[1].config.get_text_config()


@contextmanager
def record_last_hidden_states(model: Any) -> Iterator[list[Tensor]]:
    """Yield a list that receives the decoder's output, shape (batch, tokens, hidden size), in each forward pass.

    `hidden_states[-1]` is not equivalent: in Gemma 3n it has an extra axis and precedes the final norm.
    """
    states: list[Tensor] = []
    _, decoder = find_text_decoder(model)
    with decoder.register_forward_hook(lambda module, inputs, output: states.append(output[0])):
        yield states


def get_sliding_window(config: Any, layer_index: int) -> int | None:
    """Return how many positions the attention of layer `layer_index` spans, or None if it is unlimited."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer_index] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def get_rope_switch_length(config: Any) -> int | None:
    """Return the sequence length above which LongRoPE changes the position embeddings of a whole batch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for layer_parameters in by_layer_type or [parameters]:
        if layer_parameters.get("rope_type") == "longrope" or "long_mscale" in layer_parameters:
            return int(layer_parameters["original_max_position_embeddings"])
    return None
