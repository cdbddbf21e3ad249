"""A program that compares formulas. Each line of its input is a pair in JSON. It exits if one takes too long.

It is run by its path, so that it starts without importing torch.
"""

import dataclasses
import faulthandler
import functools
import json
import logging
import signal
import sys
from typing import Any

TOLERANCE = 5e-5


def main() -> None:
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from math_verify import LatexExtractionConfig, grader, parse, parser, verify

    logging.disable()  # it warns that its own time limits are off
    for number in (signal.SIGINT, signal.SIGTERM):  # the run needs this process until it has saved
        signal.signal(number, signal.SIG_IGN)

    # Units are already split off, and Math-Verify would take the variables of 2m or x + h for units.
    usual = LatexExtractionConfig().normalization_config
    config = LatexExtractionConfig(normalization_config=dataclasses.replace(usual, units=False))
    agree_to_six_places = grader.sympy_numeric_eq

    def are_close(a: Any, b: Any, *precision: int) -> bool:
        """Math-Verify's tolerance is absolute, so that all tiny numbers are equal. Add a relative one."""
        if not agree_to_six_places(a, b, *precision):
            return False
        if a.is_Matrix:  # Its entries have come through here.
            return True
        a, b = a.doit().evalf(30), b.doit().evalf(30)
        return bool(a == b or (a.is_number and b.is_number and abs(a - b) <= TOLERANCE * abs(a)))

    def capitals(formula: object) -> set[str]:
        return {*filter(str.isupper, str(formula))} - {"E"}  # SymPy writes Euler's number so

    # Math-Verify drops letter case when it parses, and again when it compares names.
    with_case, same_name = ConversionConfig(lowercase_symbols=False), grader.sympy_compare_symbols
    parser.latex2sympy = functools.partial(parser.latex2sympy, conversion_config=with_case)
    grader.sympy_compare_symbols = lambda a, b: same_name(a, b) and capitals(a) == capitals(b)
    grader.sympy_numeric_eq = are_close

    def read(formula: str) -> list[object]:
        # Math-Verify's other reader, for plain expressions, passes them to eval.
        return parse(rf"\boxed{{{formula}}}", [config], parsing_timeout=None)

    verify(read(r"\frac{1}{2}"), read("x"), timeout_seconds=None)  # slow once, so outside any time limit
    print("ready", flush=True)
    for line in sys.stdin:
        known, given, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # which also ends a computation in C
        is_equal = verify(read(known), read(given), timeout_seconds=None)
        faulthandler.cancel_dump_traceback_later()
        print(int(is_equal), flush=True)


if __name__ == "__main__":
    main()
