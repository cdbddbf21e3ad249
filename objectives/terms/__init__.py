"""Terms: each gives one number per decision. They never mask and never reduce."""

from objectives.terms.distill import DistillTerm
from objectives.terms.entropy import EntropyTerm
from objectives.terms.kl import KLTerm
from objectives.terms.nll import NLLTerm
from objectives.terms.policy import PolicyTerm
from objectives.terms.protocol import Term, TermOutput
from objectives.terms.value import ValueTerm

__all__ = ["DistillTerm", "EntropyTerm", "KLTerm", "NLLTerm", "PolicyTerm", "Term", "TermOutput", "ValueTerm"]
