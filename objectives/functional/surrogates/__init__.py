"""Surrogates: the gain that the policy maximises at each decision."""

from objectives.functional.surrogates.cispo import CISPO
from objectives.functional.surrogates.clip import Clip
from objectives.functional.surrogates.dppo import DPPO
from objectives.functional.surrogates.gmpo import GMPO
from objectives.functional.surrogates.protocol import PolicyInputs, Surrogate
from objectives.functional.surrogates.reinforce import Reinforce
from objectives.functional.surrogates.sapo import SAPO
from objectives.functional.surrogates.vespo import VESPO

__all__ = ["CISPO", "DPPO", "GMPO", "SAPO", "VESPO", "Clip", "PolicyInputs", "Reinforce", "Surrogate"]
