"""What is true of megatron-core in every family: its modules, their names, and its settings."""
