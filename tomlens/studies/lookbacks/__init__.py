"""The lookback experiments of Prakash et al. (2025). Users call `tomlens.lookbacks`."""
