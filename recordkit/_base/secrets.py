"""The functions that hide secrets. They are defined below ``errors``, which uses them too."""

from recordkit._secrets import HIDDEN, without_places, without_secrets

__all__ = ["HIDDEN", "without_places", "without_secrets"]
