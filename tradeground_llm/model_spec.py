"""Parse a model spec, `KIND:NAME`, open its back end, and identify it in cache keys.

To add a back end, implement `ModelBackend` in a new module and register a factory for it here.
Factories import their back end when called, because torch, transformers and openai are slow to import.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tradeground_base.errors import UserError
from tradeground_llm.backend import GenerationConfig, ModelBackend
from tradeground_llm.endpoint_config import EndpointConfig
from tradeground_llm.model_files import compute_model_hash, resolve_model_directory

if TYPE_CHECKING:
    from tradeground_llm.in_process_backend import InProcessBackend

BackendFactory = Callable[[str, GenerationConfig, EndpointConfig], ModelBackend]


@dataclass(frozen=True)
class BackendRegistration:
    create_backend: BackendFactory
    is_remote: bool = False
    """Whether a server runs the model. Its weights cannot then be hashed, and its calls have prices."""


def _create_transformers_backend(
    name: str, generation_config: GenerationConfig, endpoint_config: EndpointConfig
) -> ModelBackend:
    from tradeground_llm.transformers_backend import TransformersBackend

    return TransformersBackend(name, generation_config)


def _create_vllm_backend(
    name: str, generation_config: GenerationConfig, endpoint_config: EndpointConfig
) -> ModelBackend:
    from tradeground_llm.vllm_backend import VllmBackend

    return VllmBackend(name, generation_config)


def _create_endpoint_backend(
    name: str, generation_config: GenerationConfig, endpoint_config: EndpointConfig
) -> ModelBackend:
    from tradeground_llm.endpoint_backend import EndpointBackend

    return EndpointBackend(name, generation_config, endpoint_config)


BACKENDS = {
    "llm": BackendRegistration(_create_transformers_backend),
    "vllm": BackendRegistration(_create_vllm_backend),
    "openai": BackendRegistration(_create_endpoint_backend, is_remote=True),
}


@dataclass(frozen=True)
class ModelSpec:
    kind: str
    """A key of `BACKENDS`."""
    name: str
    """A directory, a repository on the Hugging Face Hub, or the name of a model on a server."""

    @classmethod
    def parse_spec(cls, spec: str) -> Self | None:
        """Return None unless `spec` is `KIND:NAME` with a registered kind. The name may contain colons."""
        kind, _, name = spec.partition(":")
        return cls(kind, name) if kind in BACKENDS and name else None

    @property
    def is_remote(self) -> bool:
        return BACKENDS[self.kind].is_remote

    @property
    def display_name(self) -> str:
        return self.name if self.is_remote else Path(self.name).name

    def open_backend(self, generation_config: GenerationConfig, endpoint_config: EndpointConfig) -> ModelBackend:
        return BACKENDS[self.kind].create_backend(self.name, generation_config, endpoint_config)

    def open_in_process_backend(self, generation_config: GenerationConfig) -> "InProcessBackend":
        """Open a back end that exposes token ids and accepts new weights, as training needs."""
        from tradeground_llm.in_process_backend import InProcessBackend

        backend = None if self.is_remote else self.open_backend(generation_config, EndpointConfig())
        if not isinstance(backend, InProcessBackend):
            raise UserError(f"Training needs a model that runs in this process (got {self.kind}:{self.name}).")
        return backend

    def find_model_directory(self) -> Path | None:
        """Return the directory of the weights, after any download. None for a remote model."""
        return None if self.is_remote else resolve_model_directory(self.name)

    # Manifests and cache keys store the next three values, so their formats are fixed.

    def compute_content_hash(self) -> str:
        """Identify the model in a manifest: by the hash of its files, or by its name if it is remote."""
        return f"{self.kind}:{self.name if self.is_remote else compute_model_hash(self.name)}"

    def compute_cache_identity(self, endpoint_config: EndpointConfig) -> list[Any]:
        """Identify the model in a cache that is shared between models and servers."""
        if self.is_remote:
            return [self.kind, [self.name, endpoint_config.base_url, endpoint_config.extra_body]]
        return [self.kind, compute_model_hash(self.name)]

    def get_server_identity(self, endpoint_config: EndpointConfig) -> list[str | None]:
        """Return what a cache key needs beside the content hash: servers may use one name for different models."""
        return [endpoint_config.base_url] if self.is_remote else []


def list_spec_formats() -> list[str]:
    return [f"{kind}:MODEL" for kind in BACKENDS]


def describe_spec_formats() -> str:
    """Return the accepted specs as a phrase for an error message."""
    *other_formats, last_format = list_spec_formats()
    return f"{', '.join(other_formats)} or {last_format}"


def validate_max_cost(max_cost: float | None, model: ModelSpec | None, endpoint_config: EndpointConfig) -> None:
    """Reject a `max_cost` that could never be reached, because calls to `model` have no price."""
    has_prices = model and model.is_remote and (endpoint_config.input_price or endpoint_config.output_price)
    if max_cost and not has_prices:
        raise UserError("--max-cost needs an endpoint's prices: give --input-price and --output-price.")
