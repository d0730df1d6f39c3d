"""Resolve an `--agent` spec: a rule, an actions file, an LLM, a trained agent or a user's Python class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from playground.agents import rules
from playground.agents.actions_file import run_actions_file
from playground.agents.oracle import run_oracle_agent
from playground.agents.portfolio_rules import PORTFOLIO_RULES
from playground.agents.python_agent import run_python_agent, seed_global_generators
from playground.agents.rollout import AgentRunner, RolloutResult
from playground.config import get_training_overrides
from playground.protocol.config import PromptConfig
from playground.scenario import TradingScenario
from playground.tools.definitions import BUILT_IN_TOOL_NAMES, load_tools
from playground.trade_gate import TradeGate
from tradeground.agent_code import AgentCode, load_agent_class, validate_llm_parameter
from tradeground.config import RunConfig
from tradeground.learners import LEARNERS
from tradeground_base.artifacts import ArtifactManifest, is_artifact, read_finished_manifest
from tradeground_base.errors import UserError, make_unknown_name_error
from tradeground_base.files import hash_files, hash_json
from tradeground_base.progress import log_info
from tradeground_base.provenance import DataRange, merge_data_ranges
from tradeground_base.user_code import guard_user_code, hash_user_code, track_file_reads
from tradeground_data.readers.config import ImportConfig
from tradeground_llm.model_spec import ModelSpec, describe_spec_formats, list_spec_formats

_MAX_HASHED_ITEMS = 64


def run_agent_file(
    scenario: TradingScenario, path: Path, class_name: str, seed: int, prompt_config: PromptConfig | None = None
) -> RolloutResult:
    """Run the class `class_name` of the file `path`. The file is reloaded, so no global state survives between runs."""
    seed_global_generators(seed)  # the file may draw random numbers at module level
    with track_file_reads() as files_read, guard_user_code(path):
        rollout = run_python_agent(scenario, load_agent_class(path, class_name), seed, prompt_config)
    return replace(rollout, file_hashes=files_read)


def hash_agent_code(agent: object) -> str:
    """Hash the bytecode of an in-memory class and the plain values that it references. Other objects are ignored."""
    return hash_json(_serialize_value(agent, depth=8))


def _serialize_value(value: object, depth: int) -> object:
    """Return nested lists of strings that represent `value` down to `depth` levels, with None for opaque objects."""
    children: list[object]
    if isinstance(value, bool | int | float | str | bytes):
        return repr(value)
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if base.__module__ != "builtins"]
        children = [item for base in bases for item in vars(base).items() if item[0] != "__firstlineno__"]
    elif isinstance(value, FunctionType):
        global_values = [value.__globals__.get(name) for name in value.__code__.co_names]
        closure_values = [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [item for item in (*global_values, *closure_values) if not callable(item)]
        children = [value.__code__, value.__defaults__, *constants]
    elif isinstance(value, CodeType):
        children = [value.co_code, value.co_consts, value.co_names]
    elif isinstance(value, partial):
        children = [value.func, value.args, *value.keywords.items()]
    elif isinstance(value, tuple) or (isinstance(value, list | dict) and len(value) <= _MAX_HASHED_ITEMS):
        children = list(value.items() if isinstance(value, dict) else value)
    else:
        return None
    return [_serialize_value(child, depth - 1) for child in children] if depth else None


DETERMINISTIC_AGENTS: dict[str, AgentRunner] = {
    "cash": rules.run_cash_agent,
    "buy-and-hold": rules.run_buy_and_hold_agent,
    **rules.SIGNAL_RULES,
    **PORTFOLIO_RULES,
    "oracle": run_oracle_agent,
}
_SPEC_FORMATS = (
    "actions:FILE",
    *list_spec_formats(),
    "FILE.py:CLASS",
    "a trained agent's directory",
)


@dataclass(frozen=True)
class ResolvedAgent:
    """A parsed agent spec, with its content hash and provenance."""

    name: str
    content_hash: str
    runner: AgentRunner | None = None
    """None for an LLM, whose runner is built from `model` and the run config."""
    model: ModelSpec | None = None
    is_seeded: bool = False
    """Whether its decisions can depend on the run's seed."""
    training_manifest: ArtifactManifest | None = None
    prm_manifest: ArtifactManifest | None = None
    prm_hash: str | None = None
    is_built_in: bool = False
    """Whether its code is part of tradeground, in which case `content_hash` does not cover the code."""
    code: AgentCode = field(default_factory=AgentCode)
    """The tools and the scaffold of `model`."""
    is_gate_open: bool | None = None
    """The state of a trained agent's trade gate in this run. None for any other agent."""

    @property
    def inherited_settings(self) -> dict[str, Any]:
        """The risk limits, time scale, prompt settings and tools of its training. The run config overrides them."""
        if not self.training_manifest:
            return {}
        tool_names = self.training_manifest.details.get("tools")
        return get_training_overrides(self.training_manifest) | ({"tools": tool_names} if tool_names else {})

    @property
    def gate_overrides(self) -> dict[str, Any]:
        """An LLM's run is replayed without its model, so the run's config must record a closed gate."""
        return {"gate": "closed"} if self.model and self.is_gate_open is False else {}

    @property
    def trained_on(self) -> tuple[DataRange, ...]:
        return merge_data_ranges(
            *(manifest.trained_on for manifest in (self.training_manifest, self.prm_manifest) if manifest)
        )

    @property
    def variant_hash(self) -> str:
        """A hash that is equal for agents that differ only in their training seed."""
        has_user_code = self.code.load_scaffold or not all(tool.is_built_in for tool in self.code.tools)
        agent_identity = (not has_user_code and _describe_training(self.training_manifest)) or self.content_hash
        return hash_json([agent_identity, _describe_training(self.prm_manifest)])


def _describe_training(manifest: ArtifactManifest | None) -> list[Any] | None:
    if manifest is None:
        return None
    return [manifest.kind, manifest.results_version, manifest.identity_config | {"seed": None}]


def resolve_agent(
    config: RunConfig,
    in_memory_agent: ResolvedAgent | None = None,
    tool_functions: Mapping[str, Callable[..., Any]] | None = None,
) -> ResolvedAgent:
    """`in_memory_agent` replaces `config.agent`. `config.tools` may refer to `tool_functions` by name."""
    resolved_agent = _add_tools(in_memory_agent or _resolve_spec(config), config, tool_functions)
    _validate_gate(resolved_agent, config)
    if config.llm and not resolved_agent.code.load_scaffold:
        raise UserError(f"--llm is the model of a Python agent, and {config.agent} is not one. Omit --llm.")
    if (resolved_agent.code.tools or config.llm) and (config.merge_windows or config.best_of > 1):
        raise UserError("--merge-windows and --best-of cannot be combined with --tools or --llm.")
    if config.search_rounds and not config.prm:
        raise UserError(f"--search-rounds {config.search_rounds} needs --best-of N and --prm DIR.")
    if config.best_of == 1 and not config.prm:
        return resolved_agent
    if config.best_of == 1 or not config.prm or not resolved_agent.model:
        raise UserError("--best-of N and --prm DIR go together, and only with an LLM agent.")
    if config.explicit_values.get("temperature") == 0:
        raise UserError("At temperature 0 every candidate of --best-of is the same. Omit --temperature, or raise it.")
    from reward_models.prm import ProcessRewardModel
    from tradeground_llm.model_files import compute_model_hash

    prm_manifest = ProcessRewardModel(config.prm).manifest
    return replace(resolved_agent, is_seeded=True, prm_manifest=prm_manifest, prm_hash=compute_model_hash(config.prm))


def _validate_gate(resolved_agent: ResolvedAgent, config: RunConfig) -> None:
    if resolved_agent.is_gate_open is None and config.gate != "auto":
        raise UserError(f"--gate {config.gate} is for a trained agent, and {config.agent} is not one.")
    if resolved_agent.is_gate_open is False and (resolved_agent.code.tools or config.llm):
        raise UserError(
            f"The trade gate of {config.llm or config.agent} is closed, which cannot be enforced with --tools or "
            "--llm. Pass --gate open to let it trade."
        )


def _resolve_gate(directory: Path, config: RunConfig) -> bool:
    """Return whether the agent that is stored in `directory` may trade in this run."""
    if config.gate != "auto":
        return config.gate == "open"
    is_open = TradeGate.from_directory(directory).is_open
    if not is_open:
        log_info(
            f"The trade gate of {directory} is closed, so the agent holds its benchmark position. "
            "Pass --gate open to let it trade."
        )
    return is_open


def _add_tools(
    resolved_agent: ResolvedAgent, config: RunConfig, tool_functions: Mapping[str, Callable[..., Any]] | None
) -> ResolvedAgent:
    specs = config.tools
    if "tools" not in config.model_fields_set:
        specs = resolved_agent.inherited_settings.get("tools", ())
        if user_tool_names := [name for name in specs if name not in BUILT_IN_TOOL_NAMES]:
            raise UserError(
                f"{resolved_agent.name} was trained with the tools {', '.join(specs)}. Pass them as --tools, with "
                f"FILE.py:{user_tool_names[0]} for your own, or pass --tools none."
            )
    tools = load_tools(specs, tool_functions)
    if tools and not resolved_agent.model:
        raise UserError(f"--tools is for an LLM, or a Python agent with --llm, and {config.agent} is neither.")
    content_hash = resolved_agent.content_hash
    if code_hashes := [tool.code_hash or hash_agent_code(tool.function) for tool in tools if not tool.is_built_in]:
        content_hash = hash_json([content_hash, code_hashes])
    return replace(resolved_agent, content_hash=content_hash, code=replace(resolved_agent.code, tools=tools))


def resolve_scaffold(name: str, code_hash: str, code: AgentCode, config: RunConfig) -> ResolvedAgent:
    """Resolve a Python agent that calls the model `config.llm`. It inherits that model's settings and provenance."""
    spec = str(config.llm)
    directory = Path(spec).expanduser()
    if model := ModelSpec.parse_spec(spec):
        llm_agent = _resolve_llm_agent(model, config)
    elif not (directory.is_dir() and (llm_agent := _resolve_trained_agent(directory, config)).model):
        raise UserError(f"--llm must be {describe_spec_formats()}, or a language model's directory (got {spec!r}).")
    content_hash = hash_json([code_hash, llm_agent.content_hash])
    return replace(llm_agent, name=name, content_hash=content_hash, is_seeded=True, code=code)


def load_agent_code(config: RunConfig) -> AgentCode:
    """Load the tools and the scaffold of a stored run's config, without its model."""
    code = _load_scaffold_code(*_split_agent_file_spec(config.agent)) if config.llm else AgentCode()
    return replace(code, tools=load_tools(config.tools))


def _load_scaffold_code(filename: str, class_name: str) -> AgentCode:
    path = _require_file(filename)
    return AgentCode(load_scaffold=partial(load_agent_class, path, class_name), scaffold_path=path)


def _split_agent_file_spec(spec: str) -> tuple[str, str]:
    filename, _, class_name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    return filename or spec, class_name


def _resolve_spec(config: RunConfig) -> ResolvedAgent:
    spec = config.agent
    kind, _, argument = spec.partition(":")
    if spec in DETERMINISTIC_AGENTS:
        return ResolvedAgent(spec, spec, DETERMINISTIC_AGENTS[spec], is_built_in=True)
    rule_name, _, stop_options = spec.partition(",")
    if stop_options and (rule_name in DETERMINISTIC_AGENTS or rule_name == "random"):
        rule = _resolve_spec(config.model_copy(update={"agent": rule_name}))
        assert rule.runner
        stop_loss, take_profit = rules.parse_rule_stops(stop_options)
        stop_runner = partial(rules.run_rule_with_stops, rule=rule.runner, stop_loss=stop_loss, take_profit=take_profit)
        return ResolvedAgent(spec, spec, stop_runner, is_seeded=rule.is_seeded, is_built_in=True)
    if spec == "random":
        return ResolvedAgent(
            spec, spec, partial(rules.run_random_agent, seed=config.seed), is_seeded=True, is_built_in=True
        )
    if kind == "actions" and argument:
        path = _require_file(argument)
        import_config = ImportConfig(timezone=config.timezone, date_order=config.date_order)
        runner = partial(run_actions_file, path=path, reading=import_config)
        return ResolvedAgent(path.stem, hash_files([path]), runner)
    if model := ModelSpec.parse_spec(spec):
        return _resolve_llm_agent(model, config)
    filename, class_name = _split_agent_file_spec(spec)
    if filename.endswith(".py"):
        path = _require_file(filename)
        validate_llm_parameter(load_agent_class(path, class_name), class_name, config.llm)
        if config.llm:
            code_hash = hash_json([class_name, hash_user_code(path)])
            return resolve_scaffold(class_name, code_hash, _load_scaffold_code(filename, class_name), config)
        prompt_config = PromptConfig.from_config(config)
        runner = partial(
            run_agent_file, path=path, class_name=class_name, seed=config.seed, prompt_config=prompt_config
        )
        return ResolvedAgent(class_name, hash_json([class_name, hash_files([path])]), runner, is_seeded=True)
    if Path(spec).expanduser().is_dir():
        return _resolve_trained_agent(Path(spec).expanduser(), config)
    if len(Path(spec).parts) > 1:
        raise UserError(f"No trained agent's directory at {spec}. For a model's name, write llm:{spec}.")
    raise make_unknown_name_error("agent", spec, [*DETERMINISTIC_AGENTS, "random", *_SPEC_FORMATS])


def _resolve_llm_agent(model: ModelSpec, config: RunConfig) -> ResolvedAgent:
    directory = model.find_model_directory()
    training = read_finished_manifest(directory) if directory and is_artifact(directory) else None
    return ResolvedAgent(
        model.display_name,
        model.compute_content_hash(),
        model=model,
        is_seeded=config.temperature > 0,
        training_manifest=training,
        is_gate_open=_resolve_gate(directory, config) if directory and training else None,
    )


def _resolve_trained_agent(directory: Path, config: RunConfig) -> ResolvedAgent:
    """Resolve a directory that holds a trained agent or a Hugging Face model."""
    manifest = (
        read_finished_manifest(directory) if is_artifact(directory) or not any(directory.glob("*config.json")) else None
    )
    learner = LEARNERS.get(manifest.kind) if manifest else None
    if manifest and not (learner and learner.is_agent):
        raise UserError(f"{directory} holds a {manifest.kind}, not a trained agent.")
    if not (learner and learner.load_name):
        return _resolve_llm_agent(ModelSpec("llm", str(directory)), config)
    agent: Any = learner.load_agent(directory)
    is_gate_open = _resolve_gate(directory, config)
    return ResolvedAgent(
        directory.resolve().name,
        hash_files(directory.glob("*.safetensors")),
        replace(agent, gate=replace(agent.gate, is_open=is_gate_open)),
        training_manifest=manifest,
        is_gate_open=is_gate_open,
    )


def _require_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"No such file: {name}")
    return path
