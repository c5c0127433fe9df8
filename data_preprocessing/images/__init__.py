"""The parts of `modelzoo preprocess images`: finding pairs, decoding them, and turning masks into classes."""
