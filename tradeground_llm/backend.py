"""The interface of all LLM back ends: prompts, completions, the generation config and the cost limit."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, Self, runtime_checkable

from pydantic import Field

from tradeground_base.config import OPERATIONAL, BaseConfig
from tradeground_base.errors import UserError

RESERVED_ANSWER_TOKENS = 32
"""Under a grammar, the thinking is closed at least this many tokens before the token limit."""
_PARTIAL_TAG = re.compile(r"<( |/[a-z]*)?\Z")


@dataclass(frozen=True)
class TextFormat:
    """The delimiters of a caller's prompts and completions, which tell a back end what to cache and when to stop.

    A completion consists of thinking between two tags, and an answer that ends with a stop string.
    """

    thinking_start_tag: str
    thinking_end_tag: str
    stop_string: str
    is_complete: Callable[[str], bool]
    """Whether a completion is finished. The stop string is not sufficient, because the thinking may quote it."""
    extract_stable_prefix: Callable[[str], str]
    """Maps a rendered prompt to the prefix that later prompts share, whose keys and values stay cached."""
    reserved_tokens: int = RESERVED_ANSWER_TOKENS
    """The length of a long answer."""

    def count_answer_tokens(self, max_tokens: int) -> int:
        """Return how many tokens before `max_tokens` the thinking is closed. A long answer gets at most half."""
        return max(min(self.reserved_tokens, max_tokens // 2), RESERVED_ANSWER_TOKENS)

    def count_reserved_tokens(self, pattern: str | None, max_tokens: int) -> int:
        """Return how many tokens a call under `pattern` leaves for a second call, which generates the answer."""
        return self.count_answer_tokens(max_tokens) if pattern and self.thinking_end_tag in pattern else 0

    def close_thinking(self, completion: str, pattern: str) -> tuple[str, str]:
        """Return a truncated `completion` with its thinking closed, and the rest of `pattern` after the thinking."""
        thinking = _PARTIAL_TAG.sub("", completion.partition(self.thinking_end_tag)[0])
        return thinking + self.thinking_end_tag, pattern.rpartition(self.thinking_end_tag)[2]


ChatMessage = dict[str, Any]
"""A chat message in OpenAI's format: `role` and `content`, and optionally `tool_calls` or `tool_call_id`."""
ToolSchema = dict[str, Any]
"""An element of `tools` in OpenAI's format."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """JSON text as the model wrote it, which may be malformed."""
    id: str = ""
    extra_content: Any = None
    """Gemini's thought signature, which must be sent back with the call."""


@dataclass(frozen=True)
class ChatPrompt:
    messages: Sequence[ChatMessage]
    """A final assistant message is a prefill, which the completion continues. `pattern` then matches the rest."""
    seed: int = 0
    """Seeds the sampling. It also distinguishes prompts with equal text in the completion cache."""
    pattern: str | None = None
    """A regular expression that the completion must match, on back ends with constrained decoding."""
    draft_completions: Sequence[str] = ()
    """Texts from which speculative decoding drafts tokens. They change the speed, not the output distribution."""
    text_format: TextFormat | None = None
    """If None, generation stops only at an end token, at the end of `pattern` or at the token limit."""
    tools: Sequence[ToolSchema] = ()
    allows_tool_calls: bool = True
    """If false, the prompt still describes `tools`, and the model must answer. Only then may `pattern` be set."""


@dataclass(frozen=True)
class Completion:
    """The output of a model for one prompt. The completion cache stores these fields as JSON."""

    text: str
    """Starts with `<think>` if the chat template left the reasoning block open."""
    is_cut_off: bool = False
    """Whether generation ended early, at the token limit or by a provider's filter."""
    reasoning: str = ""
    """The reasoning that the server returned in a separate response field."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning_fields: dict[str, Any] | None = None
    """The response fields with the reasoning behind `tool_calls`, which some providers require in the next request."""
    supports_grammar: bool = True
    """Whether the back end would enforce a pattern."""
    exceeds_context: bool = False
    """Whether the model was not called, because tool results made the prompt too long."""

    @classmethod
    def parse_values(cls, values: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`. Fields that an older version did not store get their defaults."""
        tool_calls = tuple(ToolCall(**call) for call in values.get("tool_calls", ()))
        return cls(**{**values, "tool_calls": tool_calls})


class CompletionBackend(Protocol):
    """A stateless source of completions. Models are loaded, and connections opened, on first use."""

    def complete_prompts(self, prompts: Sequence[ChatPrompt]) -> Iterator[dict[int, Completion]]:
        """Yield batches of completions, keyed by prompt index, as they arrive. Failures raise an exception."""


class ModelBackend(CompletionBackend, Protocol):
    """A back end that calls a model directly, as opposed to one that wraps another back end."""

    @property
    def max_new_tokens(self) -> int: ...

    def count_tokens(self, prompt: ChatPrompt) -> int:
        """Return the length of `prompt` in tokens, or an estimate if the tokenizer is unavailable."""

    def get_context_length(self) -> int | None:
        """Return the maximum total length of a prompt and its completion in tokens, or None if it is unknown."""


class GenerationConfig(BaseConfig):
    heading = "LLM generation"

    temperature: float = Field(0.0, ge=0, le=5)
    """The sampling temperature. 0 selects greedy decoding."""
    max_new_tokens: int = Field(256, ge=48, le=1_000_000)
    """The token limit of a completion. A truncated completion is invalid; the grammar closes the thinking earlier."""
    grammar: bool = True
    """Constrain decoding to valid completions, on back ends that support it."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The dtype of a local model: bfloat16 or float32. auto selects bfloat16 if the hardware supports it."""
    device: Annotated[str, OPERATIONAL] = "auto"
    """The device of a local model: auto, cpu, cuda, cuda:N or mps."""
    batch_size: Annotated[int | None, OPERATIONAL] = Field(None, ge=1, le=4096)
    """The maximum number of sequences that a local model decodes at once. By default it is chosen from free memory."""


def collect_completions(backend: CompletionBackend, prompts: Sequence[ChatPrompt]) -> list[Completion]:
    """Return one completion per prompt, in the order of `prompts`."""
    completions: dict[int, Completion] = {}
    for batch in backend.complete_prompts(prompts):
        completions.update(batch)
    return [completions[index] for index in range(len(prompts))]


def sum_usage(completions: Sequence[Completion]) -> dict[str, Any]:
    """Return the usage fields of concurrent `completions`: total tokens and cost, and the longest duration."""
    return {
        "prompt_tokens": sum(completion.prompt_tokens for completion in completions),
        "completion_tokens": sum(completion.completion_tokens for completion in completions),
        "cost": sum(completion.cost for completion in completions),
        "seconds": max(completion.seconds for completion in completions),
    }


def merge_system_message(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Prepend the system message to the first user message, for models without a system role."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return list(messages)
    system_message, user_message, *later_messages = messages
    content = f"{system_message['content']}\n\n{user_message['content']}"
    return [{"role": user_message["role"], "content": content}, *later_messages]


def check_context_length(prompt_tokens: int, max_new_tokens: int, context_length: int | None) -> None:
    if context_length and prompt_tokens + max_new_tokens > context_length:
        raise UserError(
            f"A prompt of up to {prompt_tokens} tokens and max_new_tokens={max_new_tokens} do not fit the model's "
            f"context of {context_length} tokens. Lower --max-new-tokens, --history or --stream-tokens."
        )


class ContextGuardBackend:
    """Marks a prompt whose tool results exceed the context of `model_backend`, where `backend` would stop the run."""

    def __init__(self, backend: CompletionBackend, model_backend: ModelBackend) -> None:
        self.backend = backend
        self.model_backend = model_backend

    def complete_prompts(self, prompts: Sequence[ChatPrompt]) -> Iterator[dict[int, Completion]]:
        fitting_indices = []
        for index, prompt in enumerate(prompts):
            if prompt.messages[-1]["role"] == "tool" and self._exceeds_context(prompt):
                yield {index: Completion("", is_cut_off=True, exceeds_context=True)}
            else:
                fitting_indices.append(index)
        for batch in self.backend.complete_prompts([prompts[index] for index in fitting_indices]):
            yield {fitting_indices[index]: completion for index, completion in batch.items()}

    def _exceeds_context(self, prompt: ChatPrompt) -> bool:
        context_length = self.model_backend.get_context_length()
        token_count = self.model_backend.count_tokens(prompt) + self.model_backend.max_new_tokens
        # A server that closes truncated thinking receives a longer prompt in its second request.
        return bool(context_length and token_count + RESERVED_ANSWER_TOKENS > context_length)


@runtime_checkable
class PricedBackend(Protocol):
    def estimate_max_cost(self, prompt: ChatPrompt) -> float:
        """Return the cost of a call whose completion and reasoning both reach their token limits."""


class CostLimitedBackend:
    """A back end that enforces `max_cost`.

    Calls run concurrently only while their maximum costs fit the remaining budget. After that they run one at a
    time, while the remaining budget covers the most expensive call so far.
    """

    def __init__(self, backend: CompletionBackend, max_cost: float, previous_costs: Iterable[float] = ()) -> None:
        self.backend = backend
        self.max_cost = max_cost
        self.costs = list(previous_costs)

    def complete_prompts(self, prompts: Sequence[ChatPrompt]) -> Iterator[dict[int, Completion]]:
        start_index = 0
        while start_index < len(prompts):
            call_count = self._count_affordable_calls(prompts[start_index:])
            for batch in self.backend.complete_prompts(prompts[start_index : start_index + call_count]):
                self.costs += [completion.cost for completion in batch.values()]
                yield {start_index + index: completion for index, completion in batch.items()}
            start_index += call_count

    def _count_affordable_calls(self, prompts: Sequence[ChatPrompt]) -> int:
        if not self.costs:
            return 1
        total_cost = sum(self.costs)
        highest_cost = max(self.costs)
        if total_cost + highest_cost > self.max_cost:
            raise UserError(
                f"Stopped at a cost of {total_cost:.4g}: the next call could exceed --max-cost {self.max_cost:g}. "
                "Rerun the command with a higher limit; a run resumes from its cached completions."
            )
        estimate_max_cost = self.backend.estimate_max_cost if isinstance(self.backend, PricedBackend) else lambda _: 0.0
        reserved_cost = 0.0
        for count, prompt in enumerate(prompts):
            reserved_cost += max(highest_cost, estimate_max_cost(prompt))
            if total_cost + reserved_cost > self.max_cost:
                return max(count, 1)
        return len(prompts)
