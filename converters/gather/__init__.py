"""From what a source stored to tensors under HF's names, and back. Specs say how."""
