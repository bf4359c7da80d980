"""Making an episode again: what is kept of a real env, and how it is drawn and restored."""
