"""Other releases of megatron-core, and the trainers built on them, on a CPU."""
