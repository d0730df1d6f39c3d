"""A numeric PPO agent, on stable-baselines3."""
