# One GPU of 24 GB. A dense model with standard attention, which supports sequence packing, and no built-in thinking mode.
model: Qwen/Qwen3-4B-Instruct-2507
steps: 500
batch_size: 8
accumulation: 2
learning_rate: 0.0002
lora_rank: 32
activation_checkpointing: true
