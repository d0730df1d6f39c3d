"""LoRA fine-tuning of SmolLM2-135M-Instruct on the same batches, against the fastest of several tuned TRL setups.

`python -m benchmarks sft` runs the default examples. `python -m benchmarks.sft_case` runs any part of the grid.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from benchmarks.generation_peers import share_weights
from benchmarks.timing import compare_with_fastest_peer, require_agreement
from playground.protocol.completion import format_completion, split_completion
from sft.config import SftConfig
from sft.examples import ExampleSampler, TrainingExample
from sft.finetune import build_trainer, build_training_arguments
from sft.teachers import build_sft_dataset
from tradeground_base.hardware import has_bfloat16, select_device
from tradeground_llm.finetuning import build_lora_config
from tradeground_llm.loading import load_model

# With these, a completion has about 256 tokens and an example about 4,000.
_LONG_THINKING_REPEATS = 12
_LONG_PROMPT_TURNS = {"short": 18, "long": 9}


def run_benchmark() -> dict[str, Any]:
    return measure_setting("short", "short", "auto", step_count=3)


def measure_setting(completions: str, prompts: str, dtype: str, step_count: int) -> dict[str, Any]:
    values = {"steps": step_count, "learning_rate": 1e-4, "dtype": dtype}
    if prompts == "long":
        values |= {"history": _LONG_PROMPT_TURNS[completions], "batch_size": 1}
    config = SftConfig.parse_values(values)
    examples = sample_examples(config, _LONG_THINKING_REPEATS if completions == "long" else 1)
    with tempfile.TemporaryDirectory() as directory:
        trainer = build_trainer(config, build_training_arguments(config, Path(directory)), examples)
        base_model = load_model(config.model, trainer.args.device, trainer.model.dtype)
        report = compare_training(trainer, base_model, config, list_peer_options(trainer.args.device))
    return report | {"setting": {"completions": completions, "prompts": prompts, "dtype": str(base_model.dtype)}}


def sample_examples(config: SftConfig, thinking_repeats: int = 1) -> list[TrainingExample]:
    """Return examples of the default teacher, with each thinking repeated to lengthen the completion."""
    sampler = ExampleSampler(build_sft_dataset(config).demonstration_sets, config.history, config.seed)
    example_count = config.steps * config.batch_size
    # An example from the start of an episode has fewer earlier turns, and is left out.
    candidates = sampler.sample_examples([()] * example_count * (config.history + 1))
    examples = [example for example in candidates if len(example.turns) > config.history][:example_count]

    def lengthen_completion(completion: Any) -> str:
        parts = split_completion(completion)
        return format_completion(" ".join([parts.thinking] * thinking_repeats), parts.action or "Hold")

    def lengthen_turn(turn: Any) -> Any:
        messages = [
            message | {"content": lengthen_completion(message["content"])}
            if message["role"] == "assistant"
            else message
            for message in turn.messages
        ]
        return replace(turn, messages=messages, completion=lengthen_completion(turn.completion))

    return [replace(example, turns=list(map(lengthen_turn, example.turns))) for example in examples]


def list_peer_options(device: torch.device) -> dict[str, dict[str, Any]]:
    """`padding_free` packs each batch into one row, and unlike `packing` keeps the batches equal to ours."""
    options: dict[str, dict[str, Any]] = {"TRL, padded": {}, "TRL, packed": {"padding_free": True}}
    if device.type == "cuda" and find_spec("liger_kernel"):
        options |= {f"{name}, Liger": values | {"use_liger_kernel": True} for name, values in options.items()}
    return options


def compare_training(
    trainer: Any, base_model: Any, config: SftConfig, peer_options: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Train each side from the same adapter, and compare their losses and median step times after the first step."""
    dataset = Dataset.from_list([row["sequences"][0] for row in trainer.train_dataset])
    tokens_per_step = sum(map(len, dataset["input_ids"])) / config.steps

    def build_peer(options: Mapping[str, Any]) -> SFTTrainer:
        arguments = SFTConfig(
            trainer.args.output_dir,
            use_cpu=trainer.args.use_cpu,
            bf16=trainer.args.bf16,
            gradient_checkpointing=False,
            activation_checkpointing=False,
            max_length=None,
            max_steps=config.steps,
            warmup_steps=trainer.args.warmup_steps,
            per_device_train_batch_size=config.batch_size,
            learning_rate=config.learning_rate,
            seed=config.seed,
            save_strategy="no",
            logging_steps=config.steps,
            disable_tqdm=True,
            report_to="none",
            **options,
        )
        model = share_weights(base_model)
        set_seed(config.seed)
        model = get_peft_model(model, build_lora_config(config, model))
        return SFTTrainer(model, arguments, train_dataset=dataset, processing_class=trainer.processing_class)

    trainer.args.save_strategy = "no"
    our_seconds, our_loss = time_training_steps("ours", lambda: trainer)
    peer_rates = {}
    for name, options in peer_options.items():
        seconds, loss = time_training_steps(name, partial(build_peer, options))
        is_close = bool(np.isclose(our_loss, loss, rtol=0.03))
        require_agreement(is_close, f"our loss {our_loss} and that of {name}, {loss}")
        peer_rates[name] = tokens_per_step / seconds
    packed_batch = next(iter(trainer.get_train_dataloader()))
    return compare_with_fastest_peer(tokens_per_step / our_seconds, peer_rates, "tokens/s") | {
        "tokens_per_step": round(tokens_per_step),
        "our_tokens_per_step": len(packed_batch["input_ids"]),
        "loss": round(our_loss, 4),
    }


class _StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self.end_times.append(time.perf_counter())


def time_training_steps(name: str, create_trainer: Callable[[], Any]) -> tuple[float, float]:
    """Return the median seconds of a step, and the mean loss."""
    gc.collect()
    trainer = create_trainer()
    timer = _StepTimer()
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(timer)
    loss = trainer.train().training_loss
    seconds = statistics.median(end - start for start, end in pairwise(timer.end_times))
    print(f"{name}: {seconds:.3f} s per step", file=sys.stderr)
    return seconds, loss


def main() -> None:
    parser = argparse.ArgumentParser(description="Print one report for each combination of the given values.")
    parser.add_argument("--completions", nargs="+", choices=["short", "long"], default=["short", "long"])
    parser.add_argument("--prompts", nargs="+", choices=["short", "long"], default=["short", "long"])
    dtypes = ["float32", "bfloat16"] if has_bfloat16(select_device()) else ["float32"]
    parser.add_argument("--dtype", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--steps", type=int, choices=range(2, 101), default=4, metavar="2..100")
    options = parser.parse_args()
    for completions, prompts, dtype in product(options.completions, options.prompts, options.dtype):
        print(json.dumps(measure_setting(completions, prompts, dtype, options.steps)), flush=True)


if __name__ == "__main__":
    main()
