"""Mutation testing of the core: python -m tests.mutation [part of a mutant's label ...]

Importing torch takes longer than most mutants live. So the tests are collected and traced once, and each
mutant is a fork with changed code objects that runs only the tests which reach its lines.
"""

import collections
import contextlib
import gc
import logging
import os
import signal
import sys
import time
import types
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from tests.mutation.mutants import mutants

ROOT = Path(__file__).parents[2]
NOT_CORE = {"cli.py", "__main__.py", "_preserve.py", "_extras.py"}
FOLDERS = ["objectives", "objectives/terms", "objectives/advantages", "objectives/scoring"]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in FOLDERS
    for path in sorted((ROOT / folder).glob("*.py"))
    if path.name not in NOT_CORE
}
TESTS = ["tests/core", "tests/terms", "tests/advantages", "tests/scoring"]
HARMLESS = Path(__file__).with_name("harmless.txt")


def passes(item):
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=None))


def trace(items):
    """For each line of the core the tests that run it, and how long each test takes."""
    files = {str(ROOT / path): path for path in SOURCES}
    reached, seconds = collections.defaultdict(set), {}
    for index, item in enumerate(items):

        def on_line(frame, event, argument, index=index):
            reached[files[frame.f_code.co_filename], frame.f_lineno].add(index)
            return on_line

        start = time.process_time()
        sys.settrace(
            lambda frame, *_, on_line=on_line: on_line if frame.f_code.co_filename in files else None
        )
        passed = passes(item)
        sys.settrace(None)
        seconds[index] = time.process_time() - start
        if not passed:
            pytest.exit(f"{item.nodeid} fails without a mutant")
    return reached, seconds


def likeliest_first(tests, items, seconds, proven):
    """Quick tests and proven killers come early; further cases of one test function come late."""
    seen, cost = collections.Counter(), {}
    for index in sorted(tests, key=lambda index: hash((index, 0))):
        seen[items[index].originalname] += 1
        repeats = 1 if proven[index] else seen[items[index].originalname]
        cost[index] = (seconds[index] + 0.02) * repeats**2 / (1 + 20 * proven[index])
    return sorted(tests, key=cost.get)


def codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def first_failure(mutant, functions, items, order):
    """The index of the first test that fails under the mutant, or None."""
    read, write = os.pipe()
    if not (child := os.fork()):
        os.setpgid(0, 0)
        changed = compile(mutant.tree(SOURCES[mutant.path]), str(ROOT / mutant.path), "exec")
        by_place = {(code.co_qualname, code.co_firstlineno): code for code in codes(changed)}
        for function in functions[str(ROOT / mutant.path)]:
            code = by_place.get((function.__code__.co_qualname, function.__code__.co_firstlineno))
            if code is not None and code.co_freevars == function.__code__.co_freevars:
                function.__code__ = code
        for index in order:
            os.write(write, b"%d " % index)
            signal.alarm(90)  # a mutant that hangs is dead too
            if not passes(items[index]):
                os._exit(1)
        os._exit(0)
    os.close(write)
    survived = os.waitpid(child, 0)[1] == 0
    if not survived:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)  # ranks that the mutant left waiting
    with os.fdopen(read) as started:
        return None if survived else int(started.read().split()[-1])


class Mutate:
    def __init__(self, wanted):
        self.wanted = wanted
        self.survivors = []

    def pytest_runtestloop(self, session):
        # Ranks are processes, which the trace cannot follow.
        ranks = [item for item in session.items if "test_ranks" in item.nodeid][-1:]
        items = [item for item in session.items if "test_ranks" not in item.nodeid]
        reached, seconds = trace(items)
        functions, killers = collections.defaultdict(list), collections.defaultdict(collections.Counter)
        for function in gc.get_objects():
            if type(function) is types.FunctionType:
                functions[function.__code__.co_filename].append(function)
        gc.freeze()
        harmless = {line.partition("  # ")[0] for line in HARMLESS.read_text().splitlines()}
        chosen = [m for path, source in SOURCES.items() for m in mutants(path, source)]
        chosen = [m for m in chosen if any(part in m.label for part in self.wanted or [""])]
        for mutant in (m for m in chosen if m.label not in harmless):
            proven = killers[mutant.path]
            tests = set().union(*(reached[mutant.path, line] for line in mutant.lines))
            order = likeliest_first(tests, items, seconds, proven)
            order += [len(items)] if "Group" in SOURCES[mutant.path] else []
            killer = first_failure(mutant, functions, items + ranks, order)
            proven[killer] += 1
            if killer is None:
                self.survivors.append(mutant)
                print(f"SURVIVED line {mutant.lines[-1]}: {mutant.label}", flush=True)
        known = sum(mutant.label in harmless for mutant in chosen)
        print(f"{len(chosen)} mutants: {known} known to be harmless, {len(self.survivors)} others survived")
        return True


if __name__ == "__main__":
    os.chdir(ROOT)
    os.environ["TEST_START_METHOD"] = "fork"
    logging.disable(logging.INFO)
    plugin = Mutate(sys.argv[1:])
    status = pytest.main([*TESTS, "-qs", "--tb=no", "-p", "no:cacheprovider", "-m", "not compiles"], [plugin])
    sys.exit(status or bool(plugin.survivors))
