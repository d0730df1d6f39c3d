# A CPU. The largest SmolLM2 whose float32 weights (1.4 GB) leave enough memory for training on a laptop.
model: HuggingFaceTB/SmolLM2-360M-Instruct
steps: 60
batch_size: 4
accumulation: 2
learning_rate: 0.0005
save_every: 10
