# Every kind of agent on real hourly BTC with news and on-chain data. docs/results.md builds the market, and has the results.
market: markets/btc
training_start: 2021-11-05  # where the news begins
start: 2023-09-01
end: 2024-09-01
folds: 2
episodes: 3  # 61 days each
venue: perpetual
fee: 0.0005
seeds: [0, 1, 2]
# The model's release date, because no earlier training cutoff is published.
cutoffs: {untuned-llm: &release 2024-10-31, sft: *release, grpo: *release, ppo: *release}
agents:
  # The LLMs decide daily, and are trained once, before the first fold.
  - name: sft
    <<: &daily {decide_every: 24, stream_tokens: 300, most_seeds: 1}
    train: sft
    training: &sft {end: 2023-09-01, steps: 80}
  - {name: ppo, <<: *daily, train: rl, sft_training: *sft, training: {end: 2023-09-01, algorithm: ppo}}
  - {name: grpo, <<: *daily, train: rl, sft_training: *sft, training: {end: 2023-09-01}}
  - name: untuned-llm
    <<: *daily
    agent: llm:HuggingFaceTB/SmolLM2-135M-Instruct
    max_new_tokens: 64  # the model does not end its thinking before the token limit

  # The others decide hourly, and are retrained for each fold and seed.
  - name: finrl-with-news
    train: finrl
    training: &ensemble
      factor_hidden_size: 32
      factor_layers: 1
      factor_epochs: 8
      factor_batch_size: 32
      factor_window: 48
      factor_warm_up: 16
      factor_learning_rate: 0.003
      factor_weight_decay: 1
  - {name: finrl-without-news, train: finrl, training: {<<: *ensemble, news: false}}
  - {name: cnn-dqn, train: dqn}
  - {name: archetype-trader, train: archetype}
  - buy-and-hold
  - cash
  - random
  - ma-cross
  - macd
  - mean-reversion
