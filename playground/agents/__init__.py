"""Agents, and the rollout loops that give them point-in-time observations."""
