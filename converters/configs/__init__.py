"""A model's `config.json`, and how it relates to the settings of a run."""
