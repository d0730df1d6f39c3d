"""The execution engine, through which every agent is trained and evaluated."""
