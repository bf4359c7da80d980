"""Opens recordings and runs."""
