# Four GPUs of 80 GB: accelerate launch --multi_gpu -m sft.train --config configs/sft/fsdp.yaml
# Full fine-tuning of 8 billion parameters. Weights, gradients and Adam state take about 130 GB, sharded across the GPUs.
model: Qwen/Qwen3-8B
fsdp: true
full_weights: true
steps: 500
batch_size: 8
learning_rate: 0.00001
activation_checkpointing: true
save_every: 250
