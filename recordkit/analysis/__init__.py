"""What is done with stored episodes: filming them, and running a policy from their starts."""
