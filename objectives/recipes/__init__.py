"""The training loops that the command runs. Each is short, and meant to be copied and edited."""

from objectives._utils.extras import require_torchrl

require_torchrl("train")
