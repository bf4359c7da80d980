"""The path of a step, from the copy to a batch that a sink can take."""
