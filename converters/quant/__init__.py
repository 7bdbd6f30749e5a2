"""Quantised weights, as lazy operations on tensors that have Hugging Face's names.

- `scheme.py` is the interface, and `known.py` lists the schemes that implement it.
- `dequantise.py` reads a quantised model as a plain one.
- `quantise.py` writes a quantised model, with `choose.py` and `plain_modules.py`.
- `decoding.py` and `encoding.py` have the lazy tensors that the built-in schemes are made of.
- `blockwise.py` has their arithmetic, which `kernel.c` speeds up.
"""
