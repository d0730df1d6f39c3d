# The learners of the suite's reference results. Their settings were fixed before any real test period was scored.
learners:
  - agent: {train: dqn}
    tasks: [sim-news-onchain, sim-cross-section, sim-book, sim-reasoning, sim-null]
  - agent: {train: dqn}
    tasks: &real-tasks
      [btc-news, btc-hourly, btc-book, btc-book-no-delay, perpetuals-daily, perpetuals-4h, spot-daily, spot-4h]
  - agent: {train: ridge}
    tasks: *real-tasks
  - agent: {train: trees}
    tasks: *real-tasks
  - agent: {train: ppo}
    tasks: &single-asset-tasks [btc-news, btc-hourly, btc-book-no-delay]
  - agent: {train: archetype}
    tasks: *single-asset-tasks
  - agent:
      train: finrl
      training: # configs/finrl/cpu.yaml
        factor_hidden_size: 32
        factor_layers: 1
        factor_epochs: 8
        factor_batch_size: 32
        factor_window: 48
        factor_warm_up: 16
        factor_learning_rate: 0.003
        factor_weight_decay: 1
    tasks: *single-asset-tasks
  - agent:
      name: sft-ungated
      train: sft
      show_series: [book_imb z-score]
      template: Trade one coin.
      training: {label_horizons: [1], teacher_min_edge_t: 0, steps: 80, batch_size: 8}
    tasks: [btc-book-no-delay]
