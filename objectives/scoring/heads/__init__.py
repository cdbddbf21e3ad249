"""One action head's log-prob, entropy and KL.

`Head` asks the distribution object. The classes that most policies use have closed forms here instead,
which take fewer kernels and never read a tensor on the host; the tests hold them to the objects' results.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributions as D
from torchrl import modules as rl

from objectives.scoring.heads.base import Head
from objectives.scoring.heads.categorical import CategoricalHead, OneHotHead
from objectives.scoring.heads.normal import IndependentNormalHead, NormalHead
from objectives.scoring.heads.tanh import TanhNormalHead

# distribution class: (closed form, the tensors that it needs, the options that it understands)
_CLOSED_FORMS: dict[Any, tuple[Callable[..., Head], set[str], set[str]]] = {
    D.Categorical: (CategoricalHead, {"logits"}, set()),
    rl.MaskedCategorical: (CategoricalHead, {"logits", "mask"}, set()),
    D.OneHotCategorical: (OneHotHead, {"logits"}, set()),
    rl.OneHotCategorical: (OneHotHead, {"logits"}, set()),
    rl.MaskedOneHotCategorical: (OneHotHead, {"logits", "mask"}, set()),
    D.Normal: (NormalHead, {"loc", "scale"}, set()),
    rl.IndependentNormal: (IndependentNormalHead, {"loc", "scale"}, set()),
    rl.TanhNormal: (TanhNormalHead, {"loc", "scale"}, {"low", "high"}),
}


def closed_form(distribution_class: Any, tensors: Iterable[str], options: Iterable[str]) -> Any:
    """The `Head` for exactly this class and these arguments, or `None`: a subclass may mean another thing."""
    known = isinstance(distribution_class, type) and _CLOSED_FORMS.get(distribution_class)
    return known[0] if known and known[1] == {*tensors} and known[2].issuperset(options) else None
