"""Adapters between TorchRL and the recorders."""
