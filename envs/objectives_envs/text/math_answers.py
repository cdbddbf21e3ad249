"""A reward for formulas, on Math-Verify. It works in a process of its own, which a time limit can end."""

import json
import re
import subprocess
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

from objectives_envs.text._extras import require
from objectives_envs.text._finding import Result
from objectives_envs.text.answers import is_right, same_number
from objectives_envs.text.examples import Prompt

# Math-Verify would read words as products of letters, and times, dates and codes as arithmetic.
_WORDS = re.compile(
    r"\A[^\W\d_][^\W_]+(?:[ ,.']+[^\W_]+|-[^\W\d_]{2,})*\Z"
    r"|(?<![\\A-Za-z])(?<!begin\{)(?<!end\{)(?!sqrt|arc|sinh|cosh|tanh)[A-Z]?[a-z]{4}"
)
_CODE = re.compile(r"\d:\d\d|:.*:|\d[A-F]* ?_|\d \d+(?![\d/])|\A\d+(?:-\d+)+\Z|\A\d+(?:[./]\d+){2,}\Z")
_BASE = re.compile(r" ?_(?:\d+|\{\d+\})\Z")
_TO_LATEX = {
    r"(?<=\d)[eE]([-+]?\d+)": r"\\times 10^{\1}",
    r"(?<![\d.^/])(\d+) (\d+)/(\d+)": r"\1\\frac{\2}{\3}",
    r"√(\d+|\w)|√\(([^()]*)\)": r"\\sqrt{\1\2}",
    "π": r"\\pi ",
    "[×·]": r"\\times ",
    "°": r"^\\circ ",
    "%": r"\\%",
    "≈": "=",
    "Ω": r"\\Omega ",
    "μ": r"\\mu ",
}


class MathAnswer:
    r"""A reward of 1 if the completion's result equals the answer as mathematics, and otherwise 0.

    It needs the extra `math`. The result is found as by `exact_answer`, but may be a formula, which
    Math-Verify parses as LaTeX and never runs. Words, two plain numbers, times, dates and numbers in
    another base are compared as by `exact_answer`.

    Args:
        seconds: A comparison that takes longer earns 0.

    Examples:
        >>> MathAnswer()("", r"So it is $\frac{\sqrt{2}}{2}$.", r"\boxed{\frac{1}{\sqrt{2}}}")
        1.0
    """

    def __init__(self, seconds: float = 5.0) -> None:
        require("math_verify", "math")
        self.seconds, self.__name__ = seconds, "math"
        self._worker: subprocess.Popen[str] | None = None

    def __call__(self, prompt: Prompt, completion: str, answer: str | None) -> float | None:
        return None if answer is None else float(is_right(completion, answer, self._same_value))

    def _same_value(self, given: Result, known: Result) -> bool:
        is_list = bool(re.fullmatch(r"-?[1-9]\d*,\d\d?", known.formula))  # rather than a decimal comma
        if not is_list and same_number(given, known):
            return True
        if _WORDS.search(known.formula) or _CODE.search(known.formula):
            return bool(given.formula) and given.sides[-1] == _BASE.sub("", known.formula)
        if given.number is not None and known.number is not None and len(known.sides) == 1 and not is_list:
            return given.value == known.value
        return any(self._verify(*pair) for pair in dict.fromkeys(_pairs(given, known)) if pair[1])

    def _verify(self, known: str, given: str) -> bool:
        pair = [_latex(known), _latex(given)]
        # Taken out while it is busy, so that an interrupted call leaves no reply for the next one.
        worker, self._worker = self._worker or self._start(), None
        print(json.dumps([*pair, self.seconds]), file=worker.stdin, flush=True)
        if not (verdict := _reply(worker)):
            _stop(worker)
            return False
        self._worker = worker
        return verdict == "1"

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", str(Path(__file__).with_name("_math_worker.py"))]
        pipe = subprocess.PIPE
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _stop, worker)
        if _reply(worker) != "ready":
            raise RuntimeError(f"Math-Verify does not start. To see why, run: {' '.join(command)}")
        return worker


def _pairs(given: Result, known: Result) -> Iterator[tuple[str, str]]:
    """The known formula, with each reading of the given one that may equal it."""
    readings = [given.formula] if len(known.sides) > 1 else given.sides[-1:]
    if "≈" in given.formula and not re.fullmatch(r"[-\d.,]+", exact := given.sides[-2:][0]):
        readings.append(exact)
    for reading in readings if given.formula else []:
        if not _CODE.search(reading):
            yield _scaled(known.formula, known.scale), _scaled(reading, given.scale)
            if ("%" in known.unit) != ("%" in given.unit):
                yield known.formula + "%" * ("%" in known.unit), reading + "%" * ("%" in given.unit)
    # What seemed a unit may be a variable, and what seemed several results may be the known list.
    if not known.unit and re.search(r"[,;A-Za-z]|\\pm", known.formula) and not _CODE.search(given.written):
        yield known.formula, given.written


def _scaled(formula: str, scale: int) -> str:
    return formula if scale == 1 else rf"({formula}) \times {scale}"


def _latex(formula: str) -> str:
    for pattern, latex in _TO_LATEX.items():
        formula = re.sub(pattern, latex, formula)
    return formula


def _reply(worker: subprocess.Popen[str]) -> str:
    assert worker.stdout is not None
    return worker.stdout.readline().strip()


def _stop(worker: subprocess.Popen[str]) -> None:
    with worker:
        worker.kill()
