"""Layouts: frozen records of where things are in a batch."""

from objectives.batch.layout.agents import Agents
from objectives.batch.layout.base import Keys, Layout, as_list
from objectives.batch.layout.steps import Steps
from objectives.batch.layout.tokens import Tokens

__all__ = ["Agents", "Keys", "Layout", "Steps", "Tokens", "as_list"]
