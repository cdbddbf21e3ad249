"""Speeds up a training step by recording its tensor operations once and replaying them."""

from objectives.tracing.tracer import Traced, trace

__all__ = ["Traced", "trace"]
