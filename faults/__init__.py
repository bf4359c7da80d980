"""Long fault tests, which CI does not run."""
