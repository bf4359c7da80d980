"""The training log, the evaluation report, the model watch and the monitor."""
