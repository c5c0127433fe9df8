"""Executing a `Graph`, with the numerics and the weight store of the device."""
