"""Facts about megatron-core that hold in every family: its modules, names and settings."""
