# The paper's backtest settings, with the small default networks and schedules.
venue: perpetual
fee: 0.0002
position_limits: {BTC: 8, ETH: 100, DOT: 2500, BNB: 200}
asset_beta1s: {BTC: 0.5, ETH: 0.7, DOT: 0.5, BNB: 0.7}
