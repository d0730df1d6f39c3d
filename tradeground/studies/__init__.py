"""Studies: train, tune, backtest and rank agents over seeds, markets and walk-forward folds."""
