"""Evaluates, compares, explains, films and plots episodes, and logs diagnostics of training."""
