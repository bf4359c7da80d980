"""Deletes episodes and clips: to hold a run within its budget, or when asked to prune."""
