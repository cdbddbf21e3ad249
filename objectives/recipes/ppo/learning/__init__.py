"""The parts from which `loop.py` puts an update together."""
