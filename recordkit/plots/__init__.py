"""Figures of episodes, runs and datasets."""
