"""The config of reinforcement learning on an LLM."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from playground.agents.memory import MemoryConfig
from playground.finetuning_config import MarketFineTuningConfig
from playground.trade_gate import TradeGateConfig
from reward_models.outcomes import RewardHorizonConfig
from reward_models.reward import RewardWeightsConfig
from tradeground_base.config import COMMA_SEPARATED, OPERATIONAL

RL = "rl"
_PPO_DEFAULTS = {"steps": 40, "group_size": 1, "batch_size": 2, "accumulation": 4, "iterations": 2, "kl": 0.01}
_REJECTION_DEFAULTS = {"branch": False, "exploration": 0.0}
_UNBRANCHED_GRPO_DEFAULTS = {"batch_size": 1}


class RlConfig(MemoryConfig, RewardHorizonConfig, RewardWeightsConfig, TradeGateConfig, MarketFineTuningConfig):
    algorithm: Literal["grpo", "ppo", "rejection"] = "grpo"
    """grpo, ppo, or rejection, which fine-tunes on the best of each state's samples."""
    level: Literal["step", "episode"] = "step"
    """What GRPO compares from one state: completions (step), or whole episodes (episode)."""
    steps: int = Field(60, ge=1)
    """Rounds, each of which collects rollouts and updates the policy. The default for PPO is 40."""
    max_minutes: float | None = Field(None, gt=0)
    """Stop after the round in which this much training time has passed, and validate and save as after the last."""
    batch_size: int = Field(4, ge=1)
    """Start states per micro-batch on each device. The default is 2 for PPO, and 1 for GRPO without branches."""
    accumulation: int = Field(2, ge=1)
    """Micro-batches per optimizer step. The default for PPO is 4."""
    episode_steps: int = Field(2, ge=1, le=1000)
    """Decisions per episode; at least `history` + 1."""
    group_size: int = Field(4, ge=1, le=256)
    """Completions, or episodes, that are sampled from one state. GRPO needs 2 to train the thinking. PPO has 1."""
    train_thinking: bool = True
    """Give the thinking's tokens an advantage. Without it only the action is trained, which is an ablation."""
    branch: bool = True
    """In step-level GRPO and in PPO, also score each completion with its action replaced by other targets."""
    max_branches: int = Field(12, ge=1, le=1000)
    """The most branches of one completion. With many assets they are a random subset of the targets."""
    prioritise: bool = True
    """Importance-sample start states by the next price move, and damp the logit gradient that they share."""
    curriculum: bool = False
    """Add the look-back `windows` one at a time, shortest first, and then mix them."""

    learning_rate: float = Field(3e-4, gt=0)
    """By default constant, after two steps of warm-up."""
    iterations: int = Field(1, ge=1, le=64)
    """Optimizer steps on each round's episodes. The default for PPO is 2."""
    clip: float = Field(0.2, gt=0, lt=1)
    """The clipping range of a token's probability ratio."""
    kl: float = Field(0.0, ge=0)
    """The coefficient of the KL divergence from the initial policy. The default for PPO is 0.01."""
    exploration: float = Field(0.12, ge=0)
    """The coefficient of a cross-entropy from the uniform distribution over targets. It prevents policy collapse."""
    gamma: float = Field(0.95, ge=0, le=1)
    """PPO's discount factor per decision."""
    gae_lambda: float = Field(0.5, ge=0, le=1)
    """PPO's GAE lambda. A low value reduces the variance from noisy market rewards."""
    value_coefficient: float = Field(0.25, ge=0)
    """The weight of PPO's value loss, which sets the step size of the value head."""

    prm: str | None = None
    """The directory of a process reward model."""
    prm_weight: float = Field(0.0, ge=0)
    """The weight of the PRM's reward term. The default is 1 when prm is given."""
    step_coefficient: float = Field(1.0, ge=0)
    """Scales the advantage that each line of a thinking gets from the PRM's score of it, relative to prm_weight."""
    orm: str | None = None
    """The directory of an outcome reward model."""
    orm_weight: float = Field(0.0, ge=0)
    """The weight of the ORM's reward term. The default is 1 when orm is given."""
    memory_runs: Annotated[tuple[str, ...], COMMA_SEPARATED] = ()
    """Stored runs of an LLM whose decisions are added to the adapter's memory. It needs `memory`."""

    format_steps: int = Field(40, ge=0)
    """A model that was never fine-tuned first gets this many SFT steps on random actions, to learn the format."""
    max_new_tokens: int = Field(128, ge=48, le=1_000_000)
    """A completion that reaches this length is truncated, and invalid."""
    vllm: bool = False
    """Generate in vLLM, on the training GPU. It needs the extra `vllm`."""
    vllm_gpu_memory_utilization: Annotated[float | None, OPERATIONAL] = Field(None, gt=0, le=1)
    """vLLM's fraction of each training GPU's memory. The default is its weights and half of the remaining memory."""
    vllm_server_url: Annotated[str | None, OPERATIONAL] = None
    """With vllm, generate on this `vllm serve` server instead, such as http://127.0.0.1:8000/v1."""
    validate_every: int = Field(20, ge=1)
    """Rounds between validations, which select the checkpoint."""
    validation_decisions: int = Field(96, ge=1)
    """Decisions per validation, taken from the end of the validation period."""
    validation_episode_steps: int = Field(8, ge=1)
    """Decisions per validation episode. Episodes are decoded in one batch, so short ones are faster on a GPU."""
    save_every: Annotated[int, OPERATIONAL] = Field(10, ge=1)
    """Rounds between the checkpoints from which an interrupted job resumes."""
    patience: int = Field(15, ge=1)
    """Stop after this many rounds of invalid completions, policy collapse or rewards without variance."""

    @property
    def is_step_grpo(self) -> bool:
        return self.algorithm == "grpo" and self.level == "step"

    @property
    def is_episode_grpo(self) -> bool:
        return self.algorithm == "grpo" and self.level == "episode"

    @property
    def turn_count(self) -> int:
        """Decisions per episode. The last must have the full `history` with which the model will be served."""
        return max(self.episode_steps, self.history + 1)

    @property
    def reward_horizon(self) -> RewardHorizonConfig:
        """Rewards that are summed over an episode must each cover one decision."""
        if self.algorithm == "ppo" or self.is_episode_grpo:
            return RewardHorizonConfig(horizon=1, env_device=self.env_device)
        return RewardHorizonConfig.from_config(self)

    @model_validator(mode="before")
    @classmethod
    def _apply_algorithm_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {f"{name}_weight": 1.0 for name in ("prm", "orm") if values.get(name)}
        if values.get("algorithm") == "ppo":
            defaults |= _PPO_DEFAULTS
        elif values.get("algorithm") == "rejection":
            defaults |= _REJECTION_DEFAULTS
        elif values.get("level") == "episode" or values.get("branch") is False:
            defaults |= _UNBRANCHED_GRPO_DEFAULTS
        return defaults | values

    @model_validator(mode="after")
    def _validate_algorithm(self) -> Self:
        if self.full_weights:
            raise ValueError("RL trains an adapter. For full_weights, use SFT, and start RL from its result.")
        if self.epochs is not None:
            raise ValueError(
                f"epochs does not apply to RL (got {self.epochs}). Set steps, the number of rounds, and iterations, "
                "the passes over each round's episodes."
            )
        if self.lora_dropout:
            raise ValueError(
                f"lora_dropout must be 0 in RL, whose probability ratios need a deterministic model "
                f"(got {self.lora_dropout})."
            )
        if self.algorithm == "ppo" and self.group_size > 1:
            raise ValueError(f"group_size must be 1 for PPO (got {self.group_size}). Raise batch_size instead.")
        if self.algorithm == "rejection" and self.group_size == 1:
            raise ValueError("group_size must be at least 2 for rejection sampling (got 1).")
        if self.algorithm == "grpo" and self.group_size == 1 and not (self.is_step_grpo and self.branch):
            raise ValueError("group_size must be at least 2 when branch is false or level is episode (got 1).")
        if self.curriculum and len(self.windows) == 1:
            raise ValueError(f"curriculum needs several windows, such as 1h,1d,1w (got {self.windows[0]}).")
        for name in ("vllm_server_url", "vllm_gpu_memory_utilization"):
            if getattr(self, name) is not None and not self.vllm:
                raise ValueError(f"{name} needs vllm (got {name}={getattr(self, name)!r} and vllm=False).")
        if self.memory_runs and not self.memory:
            raise ValueError("memory_runs needs memory, the number of decisions to retrieve, above 0.")
        return self

    @model_validator(mode="after")
    def _validate_reward_models(self) -> Self:
        for name in ("prm", "orm"):
            if getattr(self, f"{name}_weight") and not getattr(self, name):
                raise ValueError(f"{name}_weight needs {name}, the directory of a trained {name.upper()}.")
        return self
