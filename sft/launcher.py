"""The command line of a script that `accelerate launch` starts."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

from playground.scoring_command import format_scoring_hint
from tradeground_base.flags import ConfigFile, create_command_class, load_config, run_script
from tradeground_base.process import raise_gc_threshold
from tradeground_llm.finetuning_config import FineTuningConfig

OutputDirectory = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The output directory. By default one under runs/.")
]


def launch_training(config_class: type[FineTuningConfig], train_function: str, description: str) -> None:
    """Import `train_function`, a "module:name" string, after parsing flags, so that help and errors are fast."""

    def train_model(
        context: typer.Context, config_file: ConfigFile = None, output_directory: OutputDirectory = None
    ) -> None:
        config = load_config(config_class, config_file, context)
        directory = resolve_name(train_function)(config, output_directory)

        from accelerate import PartialState

        if PartialState().is_main_process:
            artifact_type = "model" if config.full_weights else "adapter"
            print(f"The {artifact_type} is in {directory}. {format_scoring_hint(directory)}")

    raise_gc_threshold()
    command_class = create_command_class(f"{config_class.__module__}:{config_class.__name__}")
    run_script(train_model, help=description, cls=command_class)
