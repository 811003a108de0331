"""The PyTorch loader: a chain of stages, which `Loader._stages` puts together."""
