"""The run folder: its scalars, writers, restarts and budget, written and read back."""
