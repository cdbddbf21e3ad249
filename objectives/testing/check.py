"""Running the laws on a subject, and reporting what they found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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
    """What one law found.

    Attributes:
        law: Its number.
        name: Its name.
        status: `"holds"`, `"broken"`, or `"n/a"` where the subject has nothing that the law speaks of.
        message: On which input it broke and what changed, or why it does not apply.

    Examples:
        >>> from objectives import Clip
        >>> check_laws(Clip(), laws=3).results
        [LawResult(law=3, name='Padding is free', status='holds', message='')]
    """

    law: int
    name: str
    status: str
    message: str = ""


@dataclass(frozen=True, repr=False)
class LawReport:
    """The results of `check_laws`, one for each law. It is true when none is broken.

    Examples:
        >>> from objectives import Clip
        >>> check_laws(Clip(), laws=[2, 3]).ok
        True
    """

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
        batch: A small batch, of four rows or more, that the loss can run on. A surrogate or term without
            one is tried on built-in steps, agents and tokens. Float64 makes the checks sharpest.
        layout: Where things are in `batch`, unless the subject is an `Objective`, which knows.
        advantage: The advantage module used with the loss, for laws 4, 8, 10 and 15.
        laws: The numbers of the laws to check. By default all are checked.
        seed: Chooses the masks and splits.

    Returns:
        A `LawReport`, which is true when no law is broken.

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
        subjects = {"": Subject(subject, batch, layout, advantage)}
    else:
        term = subject if isinstance(getattr(subject, "name", None), str) else PolicyTerm(subject)
        subjects = {
            name: Subject(*pair, None, advantage) for name, pair in examples(term, batch, layout).items()
        }
    return LawReport([_check(law, subjects, seed) for law in laws])


def law_table(reports: Mapping[str, LawReport]) -> str:
    """A Markdown table with a row for each law and a column for each report.

    Returns:
        The table as text.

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
    name = LAWS[law][0]
    if law != 15:
        return LawResult(law, name, "n/a", "the subject is no loss")
    own = (part.layout for part in module.modules() if isinstance(getattr(part, "layout", None), Layout))
    try:
        same_advantages(module, batch, layout or next(own, Steps()), torch.Generator().manual_seed(seed))
    except (Broken, NotApplicable) as reason:
        return LawResult(law, name, "broken" if isinstance(reason, Broken) else "n/a", str(reason))
    return LawResult(law, name, "holds")


def _check(law: int, subjects: dict[str, Subject], seed: int) -> LawResult:
    name, experiment = LAWS[law]
    reasons = []
    for where, subject in subjects.items():
        with preserved(subject.loss):
            subject.loss.eval()
            try:
                experiment(subject, torch.Generator().manual_seed(seed))
            except NotApplicable as reason:
                reasons.append(str(reason))
            except Broken as fault:
                return LawResult(law, name, "broken", f"{where}: {fault}" if where else str(fault))
    return (
        LawResult(law, name, "n/a", reasons[0])
        if len(reasons) == len(subjects)
        else LawResult(law, name, "holds")
    )
