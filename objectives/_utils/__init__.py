"""Checks, keys, numerics and process groups."""
