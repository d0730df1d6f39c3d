# Does thinking earn, and can rewards improve it? The test path has unseen wording, entities and combinations.
market: sim:reasoning,bars=256
episodes: 64
seeds: [0, 1, 2]
agents:
  - name: sft
    train: sft
    <<: &prompt {show_series: [news, post, pool liquidity], hide_series: [news rate], template: Trade one coin.}
    training: &sft {steps: 600, batch_size: 4, learning_rate: 0.0015, simulated_bars: 4000, validation_batches: 8}
  - name: sft-no-thinking
    train: sft
    <<: *prompt
    training: {<<: *sft, thinking: false}
  - name: weak-sft
    train: sft
    <<: *prompt
    training: &weak-sft {<<: *sft, teacher: weak-rationale}
  - name: weak-sft-sampled
    train: sft
    <<: *prompt
    training: *weak-sft
    temperature: 1
  - name: best-of-8
    train: sft
    <<: *prompt
    training: *weak-sft
    best_of: 8
    prm_training: {steps: 60, batch_size: 4, learning_rate: 0.001, states: 240, held_out: 100, simulated_bars: 4000}
  - name: grpo
    train: rl
    <<: *prompt
    sft_training: *weak-sft
    training: &grpo
      market: sim:reasoning,depth=2 # in longer chains, the reward of one step is too noisy for so few samples
      steps: 16
      layers: 24-29
      horizon: 1
      rationality_weight: 0
      simulated_bars: 8000
      validate_every: 100
      validation_decisions: 32
      validation_episode_steps: 1
      trade_gate: false # a closed gate would hide how little an ablation learns
  - name: grpo-action-only
    train: rl
    <<: *prompt
    sft_training: *weak-sft
    training: {<<: *grpo, train_thinking: false}
  - name: ppo
    train: rl
    <<: *prompt
    sft_training: *weak-sft
    training: {<<: *grpo, algorithm: ppo, batch_size: 8, accumulation: 2, iterations: 1, kl: 0}
  - name: dqn
    train: dqn
  - name: dqn-large
    train: dqn
    training: {lookback: 1, hidden_size: 256, gamma: 0, updates: 6000, simulated_bars: 200000}
  - oracle
