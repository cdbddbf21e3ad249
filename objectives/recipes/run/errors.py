"""The ways in which a run ends early, and that the command reports without a traceback."""

import sys


class RunError(Exception):
    """A problem that the user can fix. The message names the cause and what to do."""


class Interrupted(RunError):
    """A signal stopped the run, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def note(message: str) -> None:
    """Tell the user about something that does not stop the run."""
    print(f"objectives: {message}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in a one-line message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
