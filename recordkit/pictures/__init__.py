"""Writing and reading clips. Synchronous, and free of torch."""
