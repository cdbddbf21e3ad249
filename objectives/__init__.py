"""PPO, MAPPO and GRPO losses for TorchRL, with the advantages and the parts that they are made of."""

from objectives import migrations  # noqa: F401  (opens the pickles of earlier releases)
from objectives.advantages import (
    GAE,
    GDPO,
    FlagUniformGroups,
    GroupAdvantage,
    LengthAdaptive,
    OverlongPenalty,
    ReinforcePlusPlus,
    TDError,
    TeacherAdvantage,
    TokenGAE,
    VTrace,
    Whiten,
)
from objectives.advantages.rescore import Rescore
from objectives.auditing import AuditReport, Finding, audit
from objectives.batch.layout import Agents, Layout, Steps, Tokens
from objectives.batch.metrics import Max, Mean, Min, Sum
from objectives.batch.packing import pack, pad
from objectives.batch.selection import Selection
from objectives.batch.view import BatchView
from objectives.filters import Drop, Filter, FilterOutput, LogProbError
from objectives.functional.kl import KL, Band, Proportional
from objectives.functional.protocol import PolicyInputs, Surrogate
from objectives.functional.surrogates import CISPO, DPPO, GMPO, SAPO, VESPO, Clip, Reinforce
from objectives.functional.value_norm import ValueNorm
from objectives.loss.objective import Objective
from objectives.loss.reduction import Totals
from objectives.loss.splits import accumulate
from objectives.presets import cispo, dapo, distill, dr_grpo, grpo, gspo, mappo, ppo
from objectives.scoring.decisions import Decisions
from objectives.terms import (
    DistillTerm,
    EntropyTerm,
    KLTerm,
    NLLTerm,
    PolicyTerm,
    Term,
    TermOutput,
    ValueTerm,
)
from objectives.terms.correction import Correction
from objectives.terms.off_policy import OffPolicyMask
from objectives.tracing import trace

__version__ = "0.2.0"

__all__ = [
    "CISPO",
    "DPPO",
    "GAE",
    "GDPO",
    "GMPO",
    "KL",
    "SAPO",
    "VESPO",
    "Agents",
    "AuditReport",
    "Band",
    "BatchView",
    "Clip",
    "Correction",
    "Decisions",
    "DistillTerm",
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
    "NLLTerm",
    "Objective",
    "OffPolicyMask",
    "OverlongPenalty",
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
    "TeacherAdvantage",
    "Term",
    "TermOutput",
    "TokenGAE",
    "Tokens",
    "Totals",
    "VTrace",
    "ValueNorm",
    "ValueTerm",
    "Whiten",
    "accumulate",
    "audit",
    "cispo",
    "dapo",
    "distill",
    "dr_grpo",
    "grpo",
    "gspo",
    "mappo",
    "pack",
    "pad",
    "ppo",
    "trace",
]
