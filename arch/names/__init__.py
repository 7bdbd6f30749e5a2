"""Names that are no one family's: those of other trainers, and of transformers in memory."""
