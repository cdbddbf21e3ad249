"""One action head's log-prob, entropy and KL.

`Head` asks the distribution object. The classes that most policies use have closed forms here instead,
which take fewer kernels and never read a tensor on the host; the tests hold them to the objects' results.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributions as D
from torchrl import modules as rl

from objectives._utils.aliases import moved
from objectives.scoring.heads.base import Head
from objectives.scoring.heads.categorical import CategoricalHead, OneHotHead
from objectives.scoring.heads.normal import IndependentNormalHead, NormalHead
from objectives.scoring.heads.tanh import TanhNormalHead

# distribution class: (closed form, the tensors that it needs, the options that it understands)
_CLOSED_FORMS: dict[Any, tuple[Callable[..., Head], tuple[str, ...], tuple[str, ...]]] = {
    D.Categorical: (CategoricalHead, ("logits",), ()),
    rl.MaskedCategorical: (CategoricalHead, ("logits", "mask"), ()),
    D.OneHotCategorical: (OneHotHead, ("logits",), ()),
    rl.OneHotCategorical: (OneHotHead, ("logits",), ()),
    rl.MaskedOneHotCategorical: (OneHotHead, ("logits", "mask"), ()),
    D.Normal: (NormalHead, ("loc", "scale"), ()),
    rl.IndependentNormal: (IndependentNormalHead, ("loc", "scale"), ()),
    rl.TanhNormal: (TanhNormalHead, ("loc", "scale"), ("low", "high")),
}


def closed_form(distribution_class: Any, tensors: Iterable[str], options: Iterable[str]) -> Any:
    """The `Head` for exactly this class and these arguments, or `None`: a subclass may mean another thing."""
    if not isinstance(distribution_class, type) or distribution_class not in _CLOSED_FORMS:
        return None
    form, needed, known = _CLOSED_FORMS[distribution_class]
    return form if set(tensors) == set(needed) and set(options) <= set(known) else None


__getattr__ = functools.partial(moved, __name__)
