"""Shortcuts for checkpoints that repeat one record. The plain reader is their oracle in tests."""
