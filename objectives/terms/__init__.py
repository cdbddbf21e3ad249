"""Terms: each gives one number per decision. They never mask and never reduce."""

from objectives.terms.entropy import EntropyTerm
from objectives.terms.kl import KLTerm
from objectives.terms.policy import PolicyTerm
from objectives.terms.protocol import Term, TermOutput
from objectives.terms.value import ValueTerm

__all__ = ["EntropyTerm", "KLTerm", "PolicyTerm", "Term", "TermOutput", "ValueTerm"]
