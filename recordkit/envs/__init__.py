"""Translates each framework's resets and steps for the recorders."""
