"""Merge an adapter into its base model, for any server: python -m sft.export ADAPTER --out DIR"""

import shutil
from pathlib import Path
from typing import Annotated, Literal

import typer

from playground.scoring_command import format_scoring_hint
from tradeground_base.artifacts import MANIFEST_FILENAME, RESULT_FILENAME, read_finished_manifest
from tradeground_base.errors import UserError
from tradeground_base.files import write_atomically
from tradeground_base.flags import run_script
from tradeground_llm.model_files import read_base_model_name


def export_merged_model(adapter: Path, output_directory: Path, dtype: str = "float32") -> None:
    """Merge `adapter` into its base model, and copy its prompt style, limits, memories and provenance."""
    read_finished_manifest(adapter)
    if not read_base_model_name(adapter):
        raise UserError(f"{adapter} holds no fine-tuned adapter. A model trained with full_weights is served as it is.")
    if output_directory.exists():
        raise UserError(f"{output_directory} exists already, and is never overwritten.")

    import torch

    from playground.agents.memory import MemoryBank
    from tradeground_llm.loading import load_model, load_tokenizer
    from tradeground_llm.lora import merge_adapter

    model = load_model(str(adapter), torch.device("cpu"), torch.bfloat16 if dtype == "bfloat16" else torch.float32)
    merge_adapter(model)
    with write_atomically(output_directory) as temporary_path:
        model.merge_and_unload().to(getattr(torch, dtype)).save_pretrained(temporary_path)
        load_tokenizer(str(adapter)).save_pretrained(temporary_path)
        for name in (MANIFEST_FILENAME, RESULT_FILENAME):
            shutil.copyfile(adapter / name, temporary_path / name)
        if (memory_bank := MemoryBank.load_from_model(str(adapter))).entries:
            memory_bank.save_to_directory(temporary_path)


def run_export_command(
    adapter: Annotated[Path, typer.Argument(help="The directory of a fine-tuned adapter.")],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory for the model.")],
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"],
        typer.Option(help="A 16-bit dtype halves the size. float16 rounds the adapter's smallest updates to zero."),
    ] = "float32",
) -> None:
    """Merge an adapter into its base model."""
    export_merged_model(adapter, output_directory, dtype)
    print(f"The model is in {output_directory}. {format_scoring_hint(output_directory)}")


if __name__ == "__main__":
    run_script(run_export_command)
