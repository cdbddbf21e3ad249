"""Environments with many agents: PettingZoo and VMAS."""
