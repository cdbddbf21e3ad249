"""TensorDict-native policy-gradient objectives for TorchRL."""

from objectives.advantages import (
    GAE,
    GDPO,
    FlagUniformGroups,
    GroupAdvantage,
    LengthAdaptive,
    ReinforcePlusPlus,
    TDError,
    TokenGAE,
    Whiten,
)
from objectives.auditing import AuditReport, Finding, audit
from objectives.correction import Correction
from objectives.decisions import Decisions
from objectives.filters import Drop, Filter, FilterOutput, LogProbError
from objectives.kl import KL, Band, Proportional
from objectives.layout import Agents, Layout, Steps, Tokens
from objectives.metrics import Max, Mean, Min, Sum
from objectives.objective import Objective
from objectives.presets import cispo, dapo, dr_grpo, grpo, gspo, mappo, ppo
from objectives.reduction import Totals
from objectives.rescore import Rescore
from objectives.selection import Selection
from objectives.splits import accumulate
from objectives.surrogates import CISPO, GMPO, SAPO, Clip, PolicyInputs, Reinforce, Surrogate
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, Term, TermOutput, ValueTerm
from objectives.view import BatchView

__all__ = [
    "CISPO",
    "GAE",
    "GDPO",
    "GMPO",
    "KL",
    "SAPO",
    "Agents",
    "AuditReport",
    "Band",
    "BatchView",
    "Clip",
    "Correction",
    "Decisions",
    "Drop",
    "EntropyTerm",
    "Filter",
    "FilterOutput",
    "Finding",
    "FlagUniformGroups",
    "GroupAdvantage",
    "KLTerm",
    "Layout",
    "LengthAdaptive",
    "LogProbError",
    "Max",
    "Mean",
    "Min",
    "Objective",
    "PolicyInputs",
    "PolicyTerm",
    "Proportional",
    "Reinforce",
    "ReinforcePlusPlus",
    "Rescore",
    "Selection",
    "Steps",
    "Sum",
    "Surrogate",
    "TDError",
    "Term",
    "TermOutput",
    "TokenGAE",
    "Tokens",
    "Totals",
    "ValueTerm",
    "Whiten",
    "accumulate",
    "audit",
    "cispo",
    "dapo",
    "dr_grpo",
    "grpo",
    "gspo",
    "mappo",
    "ppo",
]
