"""`Objective`, which turns terms into named scalars, and `accumulate`."""
