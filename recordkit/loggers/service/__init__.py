"""One logger for many workers: its owner, the host that runs it, and clients."""
