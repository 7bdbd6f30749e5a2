"""Tensors without their data, and arithmetic that has not been done yet."""
