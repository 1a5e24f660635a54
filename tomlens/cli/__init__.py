"""The `tomlens` command line: its entry point, and what all commands share."""
