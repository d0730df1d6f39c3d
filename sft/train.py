"""Fine-tune an LLM trader: accelerate launch sft/train.py [--config FILE] [--out DIR] [--key value ...]"""

from sft.config import SftConfig
from sft.launcher import launch_training


def main() -> None:
    launch_training(SftConfig, "sft.finetune:train_sft", "Supervised fine-tuning on teachers' demonstrations.")


if __name__ == "__main__":
    main()
