"""Episodes in other tools' formats."""
