# The convolutional DQN on a strong and on a weak planted edge. About 2 minutes of one core.
markets: ["sim:easy,bars=20000", "sim:hard,bars=20000"]
episodes: 20
seeds: [0, 1, 2, 3, 4]
agents:
  - {train: dqn, training: {simulated_bars: 400000}}
  - ma-cross
  - buy-and-hold
  - oracle
