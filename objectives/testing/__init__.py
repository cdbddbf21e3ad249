"""The laws as a tool: check a surrogate, a term or a whole loss, ours or TorchRL's."""

from objectives.testing.check import LawReport, LawResult, check_laws, law_table

__all__ = ["LawReport", "LawResult", "check_laws", "law_table"]
