"""The repository's own tasks. Run `python -m xtask --help`."""
