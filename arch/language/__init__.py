"""The language that specs are written in. Its public names are in `unshard.arch`."""
