"""A program that compares pairs of formulas, a line of JSON each, and ends if one takes too long.

It is run by its path, so that it starts without torch.
"""

import faulthandler
import json
import logging
import signal
import sys


def main() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable()  # it warns that its own time limits are off
    for number in (signal.SIGINT, signal.SIGTERM):  # the run needs this process until it has saved
        signal.signal(number, signal.SIG_IGN)

    def read(formula: str) -> list[object]:
        # Math-Verify's other reader, for plain expressions, passes them to eval.
        return parse(rf"\boxed{{{formula}}}", [LatexExtractionConfig()], parsing_timeout=None)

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
