"""Finding the silent faults in a user's own pipeline."""

from objectives.auditing.report import AuditReport, Finding
from objectives.auditing.run import audit

__all__ = ["AuditReport", "Finding", "audit"]
