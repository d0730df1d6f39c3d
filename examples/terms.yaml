market: bars.csv
start: 2018-01-01  # the start of the test period; learners get only earlier data
episodes: 16       # parts of the period, which an LLM runs as one batch
fee: 0.0005
