"""Reads recordings back: episodes, queries, tables, and views for training."""
