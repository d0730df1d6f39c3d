# The ensemble with and without scored news, where only the news text predicts returns.
# The scorer is a public sentiment classifier that has never seen the simulator. About 2 minutes of one core.
market: sim:text,bars=20000
episodes: 20
seeds: [0, 1, 2, 3, 4]
agents:
  - name: without-news
    train: finrl
    training: &ensemble
      news: false
      updates: 1000
      factor_hidden_size: 32
      factor_layers: 1
      factor_epochs: 8
      factor_batch_size: 32
      factor_window: 48
      factor_warm_up: 16
      factor_learning_rate: 0.003
      factor_weight_decay: 1
  - name: with-news
    train: finrl
    training:
      <<: *ensemble
      news: true
      scorer: classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english
  - buy-and-hold
  - oracle
