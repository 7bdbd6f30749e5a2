"""The containers that checkpoints are made of: pickle, zip, safetensors, DCP and YAML."""
