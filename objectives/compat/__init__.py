"""For code written against TorchRL: its two PPO losses by their own names, and a hook for its trainers."""

from objectives.compat.hooks import AdaptKL
from objectives.compat.ppo import ClipPPOLoss, KLPENPPOLoss

__all__ = ["AdaptKL", "ClipPPOLoss", "KLPENPPOLoss"]
