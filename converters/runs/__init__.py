"""Find a save in a training run, and the files that the trainer keeps around it."""
