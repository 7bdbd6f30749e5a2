"""Save and resume a Megatron job. The public name is `unshard.tools.CheckpointManager`."""
