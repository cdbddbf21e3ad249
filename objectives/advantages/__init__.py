"""Advantage modules. They run before the loss, write into the batch, and carry no gradient."""

from objectives.advantages.gae import GAE
from objectives.advantages.group import GDPO, FlagUniformGroups, GroupAdvantage
from objectives.advantages.overlong import OverlongPenalty
from objectives.advantages.rescore import Rescore
from objectives.advantages.td_error import TDError
from objectives.advantages.teacher import TeacherAdvantage
from objectives.advantages.tokens import LengthAdaptive, ReinforcePlusPlus, TokenGAE
from objectives.advantages.vtrace import VTrace
from objectives.advantages.whiten import Whiten

__all__ = [
    "GAE",
    "GDPO",
    "FlagUniformGroups",
    "GroupAdvantage",
    "LengthAdaptive",
    "OverlongPenalty",
    "ReinforcePlusPlus",
    "Rescore",
    "TDError",
    "TeacherAdvantage",
    "TokenGAE",
    "VTrace",
    "Whiten",
]
