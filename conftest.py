from importlib.util import find_spec

# Collecting a module's doctests imports it, and TRL does not install beside the oldest Transformers.
collect_ignore = [] if find_spec("trl") else ["objectives/compat/trl.py"]
