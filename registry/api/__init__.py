"""The public functions. Import them from `unshard.registry`."""
