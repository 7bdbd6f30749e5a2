"""A running Megatron model as a source and as a target. Only these modules need torch."""
