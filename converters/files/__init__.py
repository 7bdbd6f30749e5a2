"""Bytes on disk: containers, pickles, and reading tensors out of them."""
