# The only signal is in the wording of news and posts, and the test path uses words that are absent from the training data.
market: sim:text,bars=512
episodes: 32
agents:
  - name: tuned-llm
    train: sft
    indicators: false
    training: {steps: 120}
  - name: dqn
    train: dqn
  - oracle
