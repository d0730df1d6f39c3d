"""The FinRL ensemble: alphas, a factor network, and DQNs combined by plurality vote."""
