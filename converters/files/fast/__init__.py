"""Shortcuts for checkpoints that repeat one record. Tests compare them with the plain reader."""
