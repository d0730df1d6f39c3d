"""Fine-tune an LLM trader by GRPO or PPO: accelerate launch rl_finetune/train.py --config configs/grpo.yaml"""

from rl_finetune.config import RlConfig
from sft.launcher import launch_training


def main() -> None:
    launch_training(RlConfig, "rl_finetune.finetune:train_rl", "Fine-tune an LLM trader by GRPO or PPO.")


if __name__ == "__main__":
    main()
