"""The names of the terms in the `Objective` that a pickled loss of format 1 holds, and loading drops."""

from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, ValueTerm

Policy, Value, Entropy, Penalty = PolicyTerm, ValueTerm, EntropyTerm, KLTerm
