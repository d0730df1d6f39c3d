"""The DQN training loop that all variants share, and the convolutional DQN agent."""
