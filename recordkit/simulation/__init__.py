"""Real envs, as far as making an episode again goes. No file here knows recorders or readers."""
