"""The PyTorch loader. No other layer imports torch."""
