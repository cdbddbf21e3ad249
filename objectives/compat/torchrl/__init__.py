"""Subclasses of TorchRL's losses. Only this folder uses their private names, and its tests watch those."""

from objectives._utils.extras import require_torchrl

require_torchrl("compat")

from objectives.compat.torchrl.a2c import A2CLoss  # noqa: E402
from objectives.compat.torchrl.hooks import AdaptKL  # noqa: E402
from objectives.compat.torchrl.ppo import ClipPPOLoss, IPPOLoss, KLPENPPOLoss, MAPPOLoss, PPOLoss  # noqa: E402
