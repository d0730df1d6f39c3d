"""Point-in-time market data: file readers, collectors, features and the simulator."""
