"""Runs the actor and the critic on a batch. Start at `decisions.py`, which is what a term sees."""
