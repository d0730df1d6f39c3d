name: btc-book-no-delay
version: 1
description: The rows of btc-book, with each order filled at the mid price at which its imbalance was observed.
settings:
  market: btc-book-no-delay
  start: '2026-09-21T00:00:00Z'
  end: '2026-11-01T00:00:00Z'
  venue: exchange
  fee: 1.0e-05
  episodes: 8
  training_start: '2026-07-06T02:21:00Z'
checksums:
  bars: 644a4f3f7fac005f3578b9502be5ad3c
  columns: 5aa48f6db511cf0320d269310f5b2169
recipe:
- >-
  python -c "import sys, pandas; rows = pandas.read_parquet(sys.argv[1]);
  rows['open'] = rows.close.shift().where(rows.time.diff() == '1min', rows.close); rows.to_parquet('bars.parquet')"
  minutes.parquet  # Coinbase, as in jarvisss007/crypto-microstructure on GitHub
- tradeground data import bars.parquet --asset BTC-USD --out markets/btc-book-no-delay
