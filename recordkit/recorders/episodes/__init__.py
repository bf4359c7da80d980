"""Stores transitions."""
