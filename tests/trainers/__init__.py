"""Real fine-tuning libraries, whose model in memory is the judge of what unshard writes."""
