"""The backtest of lists, against what their users did next."""
