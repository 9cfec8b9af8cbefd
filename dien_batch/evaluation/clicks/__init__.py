"""The backtest of click probabilities, against labelled impressions."""
