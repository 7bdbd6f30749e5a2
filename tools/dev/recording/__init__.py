"""Writes `tests/packed/peer-*`: checkpoints of tiny models that a peer imported and saved."""
