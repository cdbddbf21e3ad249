"""Runs the laws on a subject, and reports what they found."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.objectives import LossModule

from objectives._utils.checks import check_choice, check_part
from objectives._utils.preserve import preserved
from objectives.batch.layout import Layout, Steps
from objectives.terms import PolicyTerm
from objectives.testing.episodes import same_advantages
from objectives.testing.examples import examples
from objectives.testing.laws import LAWS
from objectives.testing.subject import Broken, NotApplicable, Subject


@dataclass(frozen=True)
class LawResult:
    """The result of checking one law.

    Attributes:
        law: Its number.
        name: Its name.
        status: `"holds"`, `"broken"`, or `"n/a"` if the law does not apply to the subject.
        message: On which input it broke and what changed, or why it does not apply.
    """

    law: int
    name: str
    status: str
    message: str = ""


@dataclass(frozen=True, repr=False)
class LawReport:
    """The results of `check_laws`, one for each law. It is true when none is broken."""

    results: list[LawResult]

    @property
    def broken(self) -> list[LawResult]:
        return [result for result in self.results if result.status == "broken"]

    @property
    def ok(self) -> bool:
        return not self.broken

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max((len(r.name) for r in self.results), default=0)
        lines = [f"{r.law:>2}  {r.name:<{width}}  {r.status:<8}{r.message}".rstrip() for r in self.results]
        return "\n".join(lines)


def check_laws(
    subject: Any,
    batch: TensorDictBase | None = None,
    *,
    layout: Layout | None = None,
    advantage: nn.Module | None = None,
    laws: int | Iterable[int] | None = None,
    seed: int = 0,
) -> LawReport:
    """Check the laws by experiment. Weights, gradients, modes and random state stay as they are.

    Args:
        subject: A surrogate, a term, an advantage module, an `Objective` or a TorchRL loss.
        batch: A small batch, of four rows or more, that the loss can run on. Without it, a surrogate or
            a term is tried on built-in steps, agents and tokens. The checks are strictest in float64.
        layout: The layout of `batch`. An `Objective` uses its own.
        advantage: The advantage module used with the loss, for laws 4, 8, 10 and 15.
        laws: The numbers of the laws to check. By default all are checked.
        seed: Chooses the masks and splits.

    Examples:
        >>> from objectives import Surrogate
        >>> def centred(step):  # looks at other decisions, padding included
        ...     return Surrogate(step.ratio * (step.advantage - step.advantage.mean()))
        >>> [result.name for result in check_laws(centred, laws=[3, 5, 6]).broken]
        ['Padding is free', 'Any split gives the whole']
    """
    check_part("subject", subject, "a surrogate, a term, an advantage module or a loss")
    laws = [laws] if isinstance(laws, int) else list(LAWS if laws is None else laws)
    for law in laws:
        check_choice("law", law, LAWS)
    if isinstance(subject, TensorDictModuleBase | nn.Sequential) and not isinstance(subject, LossModule):
        if batch is None:
            raise ValueError("An advantage module needs a batch to be checked on: check_laws(module, batch).")
        return LawReport([_check_advantage(law, subject, batch, layout, seed) for law in laws])
    if isinstance(subject, LossModule):
        if batch is None:
            raise ValueError("A whole loss needs a batch to be checked on: check_laws(loss, batch).")
        if hasattr(subject, "as_tokens"):  # a drop-in for language models
            with preserved(subject), torch.no_grad():
                subject, batch = subject.as_objective(batch), subject.as_tokens(batch)
        subjects = {"": Subject(subject, batch, layout, advantage)}
    else:
        term = subject if isinstance(getattr(subject, "name", None), str) else PolicyTerm(subject)
        subjects = {
            name: Subject(*pair, None, advantage) for name, pair in examples(term, batch, layout).items()
        }
    return LawReport([_check(law, subjects, seed) for law in laws])


def law_table(reports: Mapping[str, LawReport]) -> str:
    """Return a Markdown table with a row for each law and a column for each report.

    Examples:
        >>> from objectives import Clip
        >>> print(law_table({"Clip": check_laws(Clip(), laws=3)}))
        | law | Clip |
        | --- | --- |
        | 3. Padding is free | holds |
    """
    rows = [["law", *reports], ["---"] * (len(reports) + 1)]
    for results in zip(*(report.results for report in reports.values()), strict=True):
        cells = ["**broken**" if result.status == "broken" else result.status for result in results]
        rows.append([f"{results[0].law}. {results[0].name}", *cells])
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)


def _check_advantage(
    law: int, module: Any, batch: TensorDictBase, layout: Layout | None, seed: int
) -> LawResult:
    if law != 15:
        return LawResult(law, LAWS[law][0], "n/a", "the subject is no loss")
    own = (part.layout for part in module.modules() if isinstance(getattr(part, "layout", None), Layout))
    return _try(law, seed, same_advantages, module, batch, layout or next(own, Steps()))


def _check(law: int, subjects: dict[str, Subject], seed: int) -> LawResult:
    """A law holds if no subject breaks it, and it applies to at least one."""
    results = []
    for where, subject in subjects.items():
        with preserved(subject.loss):
            subject.loss.eval()
            results.append(result := _try(law, seed, LAWS[law][1], subject))
        if result.status == "broken":
            return replace(result, message=f"{where}: {result.message}") if where else result
    return next((result for result in results if result.status == "holds"), results[0])


def _try(law: int, seed: int, experiment: Callable[..., None], *arguments: Any) -> LawResult:
    try:
        experiment(*arguments, torch.Generator().manual_seed(seed))
    except (Broken, NotApplicable) as reason:
        return LawResult(law, LAWS[law][0], "broken" if isinstance(reason, Broken) else "n/a", str(reason))
    return LawResult(law, LAWS[law][0], "holds")
