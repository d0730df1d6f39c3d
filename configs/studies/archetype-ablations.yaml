# The paper's ablations. The edge has a half-life of 50 bars, so it often changes sign within a horizon, which a refiner can use.
market: sim:hard,edge=0.002,bars=14400
seeds: [0, 1, 2]
agents:
  - {name: full, train: archetype, training: {simulated_bars: 100000}}
  - {name: no-regret, train: archetype, training: {simulated_bars: 100000, beta1: 0}}
  - {name: no-refiner, train: archetype, training: {simulated_bars: 100000, refine: false}}
  # As in the paper, the embeddings are compared without a refiner.
  - {name: clustered, train: archetype, training: {simulated_bars: 100000, refine: false, embedding: clustered}}
  - {name: continuous, train: archetype, training: {simulated_bars: 100000, refine: false, embedding: continuous}}
  - {name: 5-archetypes, train: archetype, training: {simulated_bars: 100000, archetypes: 5}}
  - {name: 20-archetypes, train: archetype, training: {simulated_bars: 100000, archetypes: 20}}
  - {name: horizon-36, train: archetype, training: {simulated_bars: 100000, horizon: 36}}
  - {name: horizon-144, train: archetype, training: {simulated_bars: 100000, horizon: 144}}
