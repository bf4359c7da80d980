"""The episode format: writing, reading and verifying. Synchronous, and free of torch."""
