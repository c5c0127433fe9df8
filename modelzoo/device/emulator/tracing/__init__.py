"""From a PyTorch step to a `Graph`."""
