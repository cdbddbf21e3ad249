from importlib.util import find_spec

# Collecting a module's doctests imports it, and TRL does not install beside the oldest datasets and pyarrow.
collect_ignore = [] if find_spec("trl") else ["objectives/compat/trl.py"]
