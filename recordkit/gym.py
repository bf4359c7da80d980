"""The recorders as Gymnasium wrappers, for single and vector envs."""

from recordkit.envs.gymnasium.wrappers import RecordEpisodes, RecordStats, RecordVideo

__all__ = ["RecordEpisodes", "RecordStats", "RecordVideo"]
