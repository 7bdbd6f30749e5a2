"""Where files are: local folders, object stores and the Hub."""
