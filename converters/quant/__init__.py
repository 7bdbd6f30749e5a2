"""Quantised weights, as lazy operations on Hugging Face's names."""
