"""Checks the laws on a surrogate, a term, an advantage module or a whole loss, ours or TorchRL's."""

from objectives.testing.check import LawReport, LawResult, check_laws, law_table

__all__ = ["LawReport", "LawResult", "check_laws", "law_table"]
