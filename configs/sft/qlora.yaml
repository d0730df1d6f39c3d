# One GPU of 48 GB, and the extra `qlora`. The largest dense Qwen3: bitsandbytes quantizes only linear layers.
model: Qwen/Qwen3-32B
four_bit: true
steps: 500
batch_size: 4
accumulation: 4
learning_rate: 0.0001
lora_rank: 16
activation_checkpointing: true
save_every: 50
