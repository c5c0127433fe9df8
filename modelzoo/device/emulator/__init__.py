"""The emulated wafer: a step is captured once into a static `Graph`, and everything else works from that graph."""
