"""The emulated system as a process of its own, and the device that drives it."""
