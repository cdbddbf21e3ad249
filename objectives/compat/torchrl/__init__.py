"""Subclasses of TorchRL's losses. Only this folder uses their private names, and its tests watch those."""

# ruff: noqa: E402, F401
from objectives._utils.extras import require_torchrl

require_torchrl("compat")

from objectives.compat.torchrl.a2c import A2CLoss
from objectives.compat.torchrl.grpo import DAPO, CISPOLoss, GRPOLoss
from objectives.compat.torchrl.hooks import AdaptKL
from objectives.compat.torchrl.ppo import ClipPPOLoss, IPPOLoss, KLPENPPOLoss, MAPPOLoss, PPOLoss
