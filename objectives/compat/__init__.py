"""Drop-in replacements for TorchRL's PPO losses, and a hook for TorchRL's trainers."""

from objectives.compat.hooks import AdaptKL
from objectives.compat.ppo import ClipPPOLoss, IPPOLoss, KLPENPPOLoss, MAPPOLoss, PPOLoss

__all__ = ["AdaptKL", "ClipPPOLoss", "IPPOLoss", "KLPENPPOLoss", "MAPPOLoss", "PPOLoss"]
