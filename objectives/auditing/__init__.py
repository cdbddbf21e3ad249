"""Finds the faults in a user's pipeline that raise no error."""

from objectives.auditing.report import AuditReport, Finding
from objectives.auditing.run import audit

__all__ = ["AuditReport", "Finding", "audit"]
