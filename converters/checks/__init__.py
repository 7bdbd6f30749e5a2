"""Checks that read tensor data: copies, checksums, comparisons and logits."""
