# Do GRPO and PPO, from rewards alone, improve a checkpoint that has learned only the output format?
market: sim:easy,bars=512
episodes: 32
seeds: [0, 1, 2]
agents:
  - name: format-only
    train: sft
    training: {teacher: random, steps: 40, batch_size: 4}
    most_seeds: 1
  - name: grpo
    train: rl
    sft_training: &format-only {teacher: random, steps: 40, batch_size: 4, seed: 0}
  - name: ppo
    train: rl
    sft_training: *format-only
    training: {algorithm: ppo}
    most_seeds: 1
  - oracle
