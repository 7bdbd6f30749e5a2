"""Quantised weights, as lazy operations on tensors that have Hugging Face's names.

scheme.py                 the interface, and known.py the schemes that implement it
dequantise.py             reading a quantised model as a plain one
quantise.py               writing one, with choose.py and plain_modules.py
decoding.py, encoding.py  the lazy tensors that the built-in schemes are made of
blockwise.py              their arithmetic, which kernel.c speeds up
"""
