"""Steps that turn gathered tensors into a whole model. None of them knows a checkpoint format."""
