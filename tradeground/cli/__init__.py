"""The command-line interface. Each command imports its heavy libraries when it runs, so `--help` starts quickly."""
