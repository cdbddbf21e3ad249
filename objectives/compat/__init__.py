"""For code written against TorchRL: its PPO losses by their own names, and a hook for its trainers."""

from objectives.compat.hooks import AdaptKL
from objectives.compat.ppo import ClipPPOLoss, IPPOLoss, KLPENPPOLoss, MAPPOLoss, PPOLoss

__all__ = ["AdaptKL", "ClipPPOLoss", "IPPOLoss", "KLPENPPOLoss", "MAPPOLoss", "PPOLoss"]
