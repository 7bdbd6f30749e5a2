"""The spec language. Import its public names from `unshard.arch`."""
