"""The recorders as Gymnasium wrappers, for single and vector envs."""

from recordkit.adapters.gymnasium.wrappers import RecordEpisodes, RecordStats, RecordVideo

__all__ = ["RecordEpisodes", "RecordStats", "RecordVideo"]
