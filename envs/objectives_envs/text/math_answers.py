"""A reward for formulas, on Math-Verify. It works in a process of its own, which a time limit can end."""

import json
import re
import subprocess
import sys
import weakref
from pathlib import Path

from objectives_envs.text._extras import require
from objectives_envs.text.answers import exact_answer, plain
from objectives_envs.text.examples import Prompt
from objectives_envs.text.marks import final_answer, marked_answer

_WORD = r"[^\s$]{1,200}"
# LaTeX between its delimiters, or words that operators join.
_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\$([^$\n]*[^$\s])\$|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]"
    rf"|({_WORD}(?: +(?:[-+*/^]|\\times|\\cdot) +{_WORD})*)",
    re.DOTALL,
)
# Math-Verify would round these numbers, and read these words as products of letters.
_NUMBER = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+|(?=\.))(?:\.\d+)?(?:e[-+]?\d{1,3})?")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ ,.'’]+[^\W\d_]+|-[^\W\d_]{2,})*")


class MathAnswer:
    r"""1 if the completion's answer equals the known one as mathematics, else 0. It needs the extra `math`.

    The marked answer is judged, as by `exact_answer`, or else the last formula or number. It is parsed as
    LaTeX, and never run. One that takes more than `seconds` to compare earns 0. Words, and two plain
    numbers, are compared by `exact_answer`.

    Examples:
        >>> MathAnswer()("", r"So it is $\frac{\sqrt{2}}{2}$.", r"\boxed{\frac{1}{\sqrt{2}}}")
        1.0
    """

    def __init__(self, seconds: float = 5.0) -> None:
        require("math_verify", "math")
        self.seconds, self.__name__ = seconds, "math"
        self._worker: subprocess.Popen[str] | None = None

    def __call__(self, prompt: Prompt, completion: str, answer: str | None) -> float | None:
        if answer is None:
            return None
        known, given = final_answer(answer), marked_answer(completion) or _last_formula(completion)
        if _WORDS.fullmatch(plain(known)):
            return exact_answer(prompt, completion, answer) or exact_answer(prompt, given, answer)
        if _NUMBER.fullmatch(plain(known)) and _NUMBER.fullmatch(plain(given)):
            return exact_answer(prompt, completion, answer)
        pair = [formula.strip().replace(r"\$", "").strip("$") for formula in (known, given)]
        # Taken out while it is busy, so that an interrupted call leaves no reply for the next one.
        worker, self._worker = self._worker or self._start(), None
        print(json.dumps([*pair, self.seconds]), file=worker.stdin, flush=True)
        if not (verdict := _reply(worker)):
            _stop(worker)
            return 0.0
        self._worker = worker
        return float(verdict)

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", str(Path(__file__).with_name("_math_worker.py"))]
        pipe = subprocess.PIPE
        worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _stop, worker)
        if _reply(worker) != "ready":
            raise RuntimeError(f"Math-Verify does not start. To see why, run: {' '.join(command)}")
        return worker


def _last_formula(text: str) -> str:
    text = re.sub(r"(?<=[^\W\d]{2}):", ": ", text)  # a label is no part of the formula
    text = re.sub(r"(?<!\S)-\\?\$(?=\d)", "-", text)  # nor does a currency sign part a number from its minus
    found = [m for m in _FORMULA.finditer(text) if m[5] is None or re.search(r"\d|\\[a-z]", m[5])]
    return found[-1][found[-1].lastindex or 0].rstrip(".,;:*").lstrip("*") if found else text


def _reply(worker: subprocess.Popen[str]) -> str:
    assert worker.stdout is not None
    return worker.stdout.readline().strip()


def _stop(worker: subprocess.Popen[str]) -> None:
    with worker:
        worker.kill()
