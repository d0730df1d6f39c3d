"""Generate with vLLM 0.36: the logic that all its back ends share, and the back end that runs it in this process."""

import json
import os
import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from tradeground_base.errors import UserError
from tradeground_llm.backend import ChatPrompt, GenerationConfig, TextFormat, check_context_length
from tradeground_llm.in_process_backend import InProcessBackend, TokenizedCompletion
from tradeground_llm.loading import Model, encode_texts
from tradeground_llm.model_files import make_load_error, read_base_model_name, resolve_model_directory
from tradeground_llm.peft_internals import is_adapter_parameter
from tradeground_llm.sharding import iterate_whole_weights

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# Even a single GPU gets process groups, which listen on a network interface.
_SINGLE_NODE_ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# vLLM's suffix decoding drafts from earlier completions, as `NgramDrafter` does.
_SPECULATIVE_CONFIG = {"method": "suffix", "num_speculative_tokens": 8}
_MAX_FREE_MEMORY_FRACTION = 0.9
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(kw_only=True)
class _VllmSequence(TokenizedCompletion):
    """A completion in progress. It needs another call after a quoted stop string, or after truncated thinking."""

    seed: int
    max_tokens: int
    pattern: str | None
    text_format: TextFormat | None

    def count_reserved_tokens(self) -> int:
        return self.text_format.count_reserved_tokens(self.pattern, self.max_tokens) if self.text_format else 0


@dataclass(frozen=True)
class VllmRequest:
    prompt: list[int]
    pattern: str | None
    sampling_options: dict[str, Any]
    """Fields that vLLM's `SamplingParams` and its completions API have in common."""


class VllmOutput(Protocol):
    token_ids: Sequence[int]
    finish_reason: str | None
    stop_reason: int | str | None


class VllmBackendBase(InProcessBackend):
    """Tokenizes prompts in this process, and continues each completion until it is complete."""

    def __init__(self, name: str, generation_config: GenerationConfig | None = None) -> None:
        super().__init__(name, generation_config)
        self._forced_tokens: dict[str, list[int]] = {}

    @abstractmethod
    def run_requests(self, requests: Sequence[VllmRequest]) -> Sequence[VllmOutput]:
        """Submit all `requests` at once, so that vLLM batches them continuously and shares their prefixes."""

    def generate(self, prompts: Sequence[ChatPrompt]) -> Sequence[TokenizedCompletion]:
        context_length = self.get_context_length()
        max_tokens = self.max_new_tokens
        sequences = [
            _VllmSequence(
                completion.prompt,
                open_reasoning=completion.open_reasoning,
                seed=prompt.seed,
                max_tokens=max_tokens,
                pattern=prompt.pattern,
                text_format=prompt.text_format,
            )
            for prompt, completion in zip(prompts, self._encode_prompts(prompts), strict=True)
        ]
        check_context_length(max(len(sequence.prompt) for sequence in sequences), max_tokens, context_length)
        for sequence in sequences:
            self._prefill_start_tag(sequence)
        while unfinished := [
            sequence for sequence in sequences if not sequence.is_finished and len(sequence.tokens) < max_tokens
        ]:
            outputs = self.run_requests([self._build_request(sequence) for sequence in unfinished])
            for sequence, output in zip(unfinished, outputs, strict=True):
                self._append_output(sequence, output)
        return sequences

    def _prefill_start_tag(self, sequence: _VllmSequence) -> None:
        """Append the tokens of the start tag that the grammar forces. vLLM would spend a decoding pass on each.

        They exclude the end of the tag if it can form one token with the thinking's first characters.
        """
        pattern = sequence.pattern
        if not (pattern and sequence.text_format and pattern.startswith(sequence.text_format.thinking_start_tag)):
            return
        if pattern not in self._forced_tokens:
            matcher = LLMatcher(self._grammar_tokenizer, LLMatcher.grammar_from_regex(pattern))
            self._forced_tokens[pattern] = matcher.compute_ff_tokens()
        tokens = self._forced_tokens[pattern]
        forced_text = self._grammar_tokenizer.decode_str(tokens)
        if sequence.text_format.thinking_start_tag.startswith(forced_text):
            sequence.tokens += tokens
            sequence.pattern = pattern.removeprefix(forced_text)

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return from_tokenizer(self.tokenizer)

    def _build_request(self, sequence: _VllmSequence) -> VllmRequest:
        reserved_tokens = sequence.count_reserved_tokens()
        sampling_options = {
            "temperature": self.generation_config.temperature,
            "seed": (sequence.seed + len(sequence.tokens)) % 2**63,  # each call needs a different seed
            "max_tokens": self.max_new_tokens - len(sequence.tokens) - reserved_tokens,
            "stop": [sequence.text_format.stop_string] if sequence.text_format else [],
        }
        return VllmRequest(sequence.prompt + sequence.tokens, sequence.pattern, sampling_options)

    def _append_output(self, sequence: _VllmSequence, output: VllmOutput) -> None:
        if output.finish_reason not in ("stop", "length"):
            raise UserError(f"vLLM aborted a completion (finish_reason={output.finish_reason!r}). See its log above.")
        sequence.tokens += output.token_ids
        text_format = sequence.text_format
        if text_format is None:
            sequence.is_finished = output.finish_reason == "stop"
            return
        text = self.decode_completion(sequence)
        has_end_token = output.finish_reason == "stop" and output.stop_reason != text_format.stop_string
        sequence.is_finished = has_end_token or text_format.is_complete(text)
        if not sequence.is_finished and sequence.pattern and sequence.count_reserved_tokens():
            thinking, sequence.pattern = text_format.close_thinking(text, sequence.pattern)
            sequence.tokens = encode_texts(self.tokenizer, [thinking])[0]


class VllmBackend(VllmBackendBase):
    def __init__(
        self, name: str, generation_config: GenerationConfig | None = None, gpu_memory_utilization: float | None = None
    ) -> None:
        """`gpu_memory_utilization` is vLLM's fraction of the GPU's memory. If None, free memory determines it."""
        super().__init__(name, generation_config)
        self.gpu_memory_utilization = gpu_memory_utilization
        self._adapter_id = 1
        self._synced_adapter_directory: tempfile.TemporaryDirectory[str] | None = None
        if self.generation_config.device not in ("auto", "cuda"):
            raise UserError(
                f"vLLM uses the first visible GPU (got device={self.generation_config.device!r}). "
                "Select the GPU with CUDA_VISIBLE_DEVICES instead of --device."
            )

    def get_context_length(self) -> int | None:
        return int(self._engine.model_config.max_model_len)

    def sync_weights(self, trained_model: Model) -> None:
        # vLLM caches adapters and their prefixes by name and id, so new weights need a new id.
        self._adapter_id += 1
        self._synced_adapter_directory = self._synced_adapter_directory or tempfile.TemporaryDirectory()
        self._adapter_directory = Path(self._synced_adapter_directory.name)
        weights = gather_adapter_weights(trained_model)
        trained_model.save_pretrained(
            self._synced_adapter_directory.name, state_dict=weights, save_embedding_layers=False
        )

    def run_requests(self, requests: Sequence[VllmRequest]) -> Sequence[VllmOutput]:
        engine = self._engine
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest
        from vllm.sampling_params import StructuredOutputsParams

        sampling_params = [
            SamplingParams(
                **request.sampling_options,
                structured_outputs=StructuredOutputsParams(regex=request.pattern) if request.pattern else None,
            )
            for request in requests
        ]
        lora_request = LoRARequest(f"adapter-{self._adapter_id}", self._adapter_id, str(self._adapter_directory))
        results = engine.generate(
            [{"prompt_token_ids": request.prompt} for request in requests],
            sampling_params,
            use_tqdm=False,
            lora_request=lora_request if self._adapter_directory else None,
        )
        return [result.outputs[0] for result in results]

    @cached_property
    def _adapter_directory(self) -> Path | None:
        directory = resolve_model_directory(self.name)
        return directory if read_base_model_name(directory) else None

    @cached_property
    def _engine(self) -> Any:
        configure_vllm_environment()
        try:
            from vllm import LLM
        except ImportError as error:
            raise UserError(
                f"vLLM cannot be imported ({error}). Install the `vllm` extra, or use llm:{self.name}."
            ) from None
        base_directory = resolve_model_directory(read_base_model_name(resolve_model_directory(self.name)) or self.name)
        if read_base_model_name(base_directory):
            raise UserError(f"vLLM cannot stack an adapter on an adapter. Use llm:{self.name}.")
        options = self._build_engine_options(base_directory)
        try:
            return LLM(**options)
        except Exception as error:
            raise make_load_error(self.name, error) from None

    def _build_engine_options(self, base_directory: Path) -> dict[str, Any]:
        config = self.generation_config
        options = {
            "model": str(base_directory),
            "tokenizer": self.tokenizer.name_or_path,
            "tokenizer_mode": "hf",
            "dtype": config.dtype,
            "max_model_len": -1,  # the maximum that fits in GPU memory
            "max_num_seqs": config.batch_size,
            "enable_prefix_caching": True,
            "speculative_config": dict(_SPECULATIVE_CONFIG),
            "structured_outputs_config": {"backend": "guidance"},  # llguidance, as with transformers
        }
        if self._adapter_directory:
            if config.dtype == "float32":
                raise UserError(f"vLLM runs adapters only in 16 bits (got dtype='float32'). Use llm:{self.name}.")
            options |= {"enable_lora": True, "max_lora_rank": _select_max_lora_rank(self._adapter_directory)}
        if self._synced_adapter_directory and int(os.getenv("WORLD_SIZE", "1")) > 1:
            options["distributed_executor_backend"] = "external_launcher"  # each rank has its own engine
        options["gpu_memory_utilization"] = self.gpu_memory_utilization or self._select_memory_fraction(base_directory)
        return options

    def _select_memory_fraction(self, base_directory: Path) -> float:
        """Take the weights and half of the remaining free memory. The rest is for training, a PRM or a judge."""
        if not torch.cuda.is_available():
            raise UserError(f"vLLM needs a CUDA GPU, and torch finds none. Use llm:{self.name}.")
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        weight_bytes = sum(path.stat().st_size for path in base_directory.glob("*.safetensors"))
        return min((weight_bytes + free_bytes) / 2, free_bytes * _MAX_FREE_MEMORY_FRACTION) / total_bytes


def configure_vllm_environment() -> None:
    """Call this before importing vLLM, which reads some of these variables on import."""
    os.environ.update(_ENVIRONMENT)
    world_size = os.getenv("WORLD_SIZE", "1")
    if os.getenv("LOCAL_WORLD_SIZE", world_size) == world_size:
        os.environ.update(_SINGLE_NODE_ENVIRONMENT)


def gather_adapter_weights(trained_model: Model) -> dict[str, torch.Tensor]:
    """Return the `state_dict` for `save_pretrained`. If `trained_model` is sharded, all ranks must call this."""
    weights = iterate_whole_weights(trained_model, lambda name, _: is_adapter_parameter(name))
    return {name: weight.cpu() for name, weight in weights}


def _select_max_lora_rank(adapter_directory: Path) -> int:
    """Return the smallest value of vLLM's `max_lora_rank` that is at least the adapter's rank."""
    config = json.loads((adapter_directory / "adapter_config.json").read_bytes())
    rank = max([config.get("r", 0), *(config.get("rank_pattern") or {}).values()])
    if not 0 < rank <= _LORA_RANKS[-1] or config.get("modules_to_save") or config.get("use_dora"):
        raise UserError(
            f"vLLM serves only plain LoRA, without DoRA or modules_to_save, of rank 1 to {_LORA_RANKS[-1]} "
            f"(got rank {rank}). Use llm:{adapter_directory}."
        )
    return next(max_rank for max_rank in _LORA_RANKS if max_rank >= rank)
