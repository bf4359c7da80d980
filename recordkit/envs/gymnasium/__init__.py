"""The recorders as Gymnasium wrappers."""
