"""The results of the localizer study, and the statistics behind them."""
