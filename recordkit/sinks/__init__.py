"""Clips, episodes and statistics, free of any env framework."""
