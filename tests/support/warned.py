"""Counts recordkit's own warnings."""

from recordkit.errors import RecordkitWarning


def our_count(caught):
    """The garbage collector may add warnings about what earlier tests left, at any moment."""
    return sum(issubclass(each.category, RecordkitWarning) for each in caught)
