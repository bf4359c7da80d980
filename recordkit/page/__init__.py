"""The web page's files, and what it shows of an episode: for the viewer and for HTML exports."""

from pathlib import Path

STATIC = Path(__file__).parent / "static"
