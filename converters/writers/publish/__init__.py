"""Make an output folder appear whole or not at all, with staging, locks and resuming."""
