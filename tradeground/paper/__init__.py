"""Paper trading: a session on a live feed, and its stored orders and fills."""
