"""Handing a lazy model to transformers or to a server, with no weights written.

The modules import torch and transformers only when a function needs them, except for `deferred`.
"""
