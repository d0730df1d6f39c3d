"""Text agents: the LLM agent, its rollout loop, and an estimate of its prompt lengths."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow.compute as pc

from playground.agents.rollout import AgentTurn, RolloutResult
from playground.engine.actions import OrderArrays
from playground.engine.episodes import EpisodeBatch
from playground.envs.text import TextEnv, TextObservation
from playground.protocol.completion import (
    HOLD_PATTERN,
    format_completion,
    format_history_turn,
    parse_completion,
    split_completion,
)
from playground.protocol.instructions import TEXT_FORMAT
from playground.tools.context import DecisionPoint
from playground.tools.session import ToolSession
from playground.tools.toolbox import Toolbox
from tradeground_base.progress import track_progress
from tradeground_llm.backend import (
    RESERVED_ANSWER_TOKENS,
    ChatMessage,
    ChatPrompt,
    Completion,
    CompletionBackend,
    ModelBackend,
    ToolSchema,
    collect_completions,
)
from tradeground_llm.routines import PromptRoutine, gather_routines, measure_usage, run_routine

_MAX_DRAFT_COMPLETIONS = 8
_TOKENS_PER_ORDER = 12
_MAX_RESERVED_ORDERS = 20
# Text that most completions contain. Speculative decoding drafts from it until an episode has completions of its own.
_DEFAULT_DRAFT_TEXTS = tuple(format_completion("The|.", "Target 100%").split("|"))


@dataclass(frozen=True, kw_only=True)
class LocatedObservation(TextObservation):
    """An observation with its position in the market, from which tools and scaffolds read further data."""

    point: DecisionPoint
    state: EpisodeBatch
    """A copy of the episode, as a batch of size 1."""


def locate_observations(env: TextEnv, text_observations: Sequence[TextObservation]) -> list[LocatedObservation]:
    """`text_observations` are the current observations of `env`."""
    located_observations = []
    for text_observation in text_observations:
        state = env.episodes.fork([text_observation.episode])
        point = DecisionPoint(env.renderer, int(state.bars[0]), int(state.first_bars[0]))
        located_observations.append(LocatedObservation(**vars(text_observation), point=point, state=state))
    return located_observations


class TextAgent(Protocol):
    def generate_turns(self, text_observations: Sequence[TextObservation]) -> list[AgentTurn]:
        """Return one turn per observation. Keep all state per episode: one episode's past is another's future."""


class LlmAgent:
    """Prompts `backend` with each observation and the recent turns of its episode."""

    def __init__(
        self,
        backend: CompletionBackend,
        env: TextEnv,
        seed: int = 0,
        grammar: bool = True,
        toolbox: Toolbox | None = None,
        allows_orders: bool = True,
    ) -> None:
        """Without `allows_orders`, the model still writes its thinking, and the grammar allows only `Hold`."""
        self.backend = backend
        self.seed = seed
        self.toolbox = toolbox
        self.instructions = env.instructions
        self.action_space = env.action_space
        self.pattern = env.completion_pattern if grammar else None
        if not allows_orders:
            self.pattern = HOLD_PATTERN
        reserved_tokens = RESERVED_ANSWER_TOKENS + _TOKENS_PER_ORDER * (
            min(env.scenario.universe_size, _MAX_RESERVED_ORDERS) - 1
        )
        self._text_format = replace(TEXT_FORMAT, reserved_tokens=reserved_tokens)
        history_length = env.renderer.prompt_config.history
        self._history: defaultdict[int, deque[tuple[str, str]]] = defaultdict(lambda: deque(maxlen=history_length))
        self._draft_texts: defaultdict[int, deque[str]] = defaultdict(lambda: deque(maxlen=_MAX_DRAFT_COMPLETIONS))

    def generate_turns(self, text_observations: Sequence[TextObservation]) -> list[AgentTurn]:
        prompts = [self.build_prompt(text_observation) for text_observation in text_observations]
        sessions = [self.start_tool_session(text_observation) for text_observation in text_observations]
        if self.toolbox:
            routines = [self._generate_with_tools(*pair) for pair in zip(sessions, prompts, strict=True)]
            completions = run_routine(gather_routines(routines), self.backend)
        else:
            completions = collect_completions(self.backend, prompts)
        turns = []
        for text_observation, completion, session in zip(text_observations, completions, sessions, strict=True):
            tool_calls = session.records if session else ()
            parsed = parse_completion(get_usable_text(completion), self.action_space)
            turns.append(AgentTurn(text_observation.observations, completion, parsed.invalid_cause, tool_calls))
            action_text = self.action_space.format_orders(parsed.orders)
            history_text = format_history_turn(completion.text, action_text)
            self._history[text_observation.episode].append((text_observation.observations, history_text))
            self._draft_texts[text_observation.episode].append(completion.text)
        return turns

    def build_prompt(self, text_observation: TextObservation) -> ChatPrompt:
        """Build the prompt. Its sampling seed depends only on the run's seed, the episode and the step."""
        seed = (
            np.random.SeedSequence([self.seed, text_observation.episode, text_observation.step]).generate_state(1)[0]
            >> 1
        )
        messages = self.instructions.conversation(
            text_observation.observations, self._history[text_observation.episode]
        )
        draft_texts = tuple(self._draft_texts[text_observation.episode]) or _DEFAULT_DRAFT_TEXTS
        return ChatPrompt(messages, int(seed), self.pattern, draft_texts, self._text_format)

    def start_tool_session(self, text_observation: TextObservation) -> ToolSession | None:
        if self.toolbox is None:
            return None
        assert isinstance(text_observation, LocatedObservation)
        return ToolSession(self.toolbox, text_observation.point)

    def is_valid(self, completion: Completion) -> bool:
        return parse_completion(get_usable_text(completion), self.action_space).invalid_cause is None

    def _generate_with_tools(self, session: ToolSession | None, prompt: ChatPrompt) -> PromptRoutine[Completion]:
        """Return the final completion, with the usage of all calls of the decision."""
        assert session
        completion, usage = yield from measure_usage(session.generate_answer(prompt, self.is_valid))
        return replace(completion, **usage)


def get_usable_text(completion: Completion) -> str | None:
    """Return the text of `completion`, or None if it was truncated at the token limit."""
    return None if completion.is_cut_off else completion.text


def extract_thinking(completion: Completion) -> str:
    """Return the back end's reasoning text followed by the `<thinking>` block."""
    return "\n".join(filter(None, [completion.reasoning, split_completion(completion.text).thinking]))


def run_text_agent(env: TextEnv, agent: TextAgent) -> RolloutResult:
    """Run all episodes of `env` in lock step, one batch of prompts per step."""
    scenario = env.scenario
    turns_by_step = {}
    orders = OrderArrays.create_holds(scenario.step_count, scenario.asset_count)
    text_observations = env.reset()
    with track_progress("Deciding", scenario.step_count) as advance:
        while text_observations:
            turns = agent.generate_turns(locate_observations(env, text_observations))
            for text_observation, turn in zip(text_observations, turns, strict=True):
                step = int(scenario.episode_step_offsets[text_observation.episode]) + text_observation.step
                turns_by_step[step] = turn
                orders.place_orders(step, parse_completion(get_usable_text(turn.reply), env.action_space).orders)
            text_observations, _ = env.step([get_usable_text(turn.reply) for turn in turns])
            advance(len(turns))
    return RolloutResult(orders, [turns_by_step[step] for step in range(scenario.step_count)])


TYPICAL_COMPLETION_TOKENS = 150
_SAMPLE_COUNT = 16
# Per turn. The position and the profit are not known yet, and the longest text need not have the most tokens.
_MARGIN_TOKENS = 12


@dataclass(frozen=True)
class PromptSizes:
    """The messages of a run's first prompt, and the estimated mean and maximum prompt length."""

    first_messages: list[ChatMessage]
    mean_tokens: int
    max_tokens: int


def estimate_prompt_sizes(
    env: TextEnv, backend: ModelBackend, extra_tokens_per_turn: int = 0, tools: Sequence[ToolSchema] = ()
) -> PromptSizes:
    """Estimate prompt lengths from observations of an all-cash portfolio, without generating any completion."""
    scenario = env.scenario
    history_length = min(env.renderer.prompt_config.history, int(np.diff(scenario.episode_step_offsets).max()) - 1)
    exposure = np.zeros((scenario.step_count, scenario.asset_count))
    equity = np.full(scenario.step_count, scenario.config.cash)
    first_bars = scenario.episode_bar_offsets[scenario.decision_episode_ids]
    observations = env.renderer.render_decisions(scenario.decision_bars, first_bars, exposure, equity)

    def count_prompt_tokens(step: int) -> int:
        text = observations[step].as_py()
        token_count = backend.count_tokens(
            ChatPrompt(env.instructions.conversation(text, [(text, "")] * history_length), tools=tools)
        )
        return token_count + extra_tokens_per_turn * (history_length + 1)

    sampled_steps = np.linspace(0, scenario.step_count - 1, _SAMPLE_COUNT).astype(int)
    mean_tokens = np.mean([count_prompt_tokens(step) for step in sampled_steps])
    longest_steps = np.argsort(pc.utf8_length(observations))[-_SAMPLE_COUNT:]
    max_tokens = max(map(count_prompt_tokens, longest_steps))
    history_completion_tokens = history_length * min(TYPICAL_COMPLETION_TOKENS, backend.max_new_tokens)
    return PromptSizes(
        env.instructions.conversation(env.reset()[0].observations),
        round(mean_tokens) + history_completion_tokens,
        max_tokens + _MARGIN_TOKENS * (history_length + 1) + history_completion_tokens,
    )
