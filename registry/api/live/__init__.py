"""The functions for training code. Each is collective, and imports torch only when it is called."""
