"""The training loops that the command runs. Each is short, and meant to be copied and edited."""
