"""Runs recorded episodes again."""
