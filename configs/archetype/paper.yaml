# The settings of Zong et al. (AAAI 2026). docs/archetype.md has the command, with the paper's bars and dates.
venue: perpetual
fee: 0.0002
position_limits: {BTC: 8, ETH: 100, DOT: 2500, BNB: 200}
horizon: 72

demonstrations: 30000
hidden_size: 128
embedding_size: 16
archetypes: 10
beta0: 0.25
epochs: 100

selector_steps: 3000000
alpha: 1

refiner_steps: 1000000
asset_beta1s: {BTC: 0.5, ETH: 0.7, DOT: 0.5, BNB: 0.7}
beta2: 1

# The paper does not specify these values.
policy_size: 128
learning_rate: 0.001
validations: 30
