"""The published algorithms, each a few lines that assemble an `Objective`.

Every preset starts its filters with `Drop("mask_sample", required=False)`.
"""

from collections.abc import Mapping, Sequence

from torch import nn

from objectives._utils.checks import Range, Scalar, check_number
from objectives._utils.keys import Key
from objectives.batch.layout import Agents, Layout, Steps, Tokens
from objectives.filters import Drop, Filter
from objectives.functional.kl import KL
from objectives.functional.surrogates import CISPO, Clip
from objectives.loss.objective import Objective
from objectives.loss.terms import checked_filters
from objectives.terms import EntropyTerm, KLTerm, PolicyTerm, Term, ValueTerm
from objectives.terms.policy import Weights


def ppo(
    actor: nn.Module | None,
    critic: nn.Module | None,
    *,
    clip: Range = 0.2,
    value_coef: Scalar = 0.5,
    value_clip: Scalar | None = None,
    entropy_coef: Scalar | Mapping[Key, Scalar] = 0.0,
    kl: KL | None = None,
    filters: Sequence[Filter] = (),
    layout: Layout = Steps(),
) -> Objective:
    """Proximal policy optimisation (Schulman et al., 2017).

    `kl` is against the old policy, and `clip=None` with a `kl` is the paper's penalty form. A Python 0 as
    a coefficient, or `critic=None`, leaves that term out; a tensor never does.

    Returns:
        An `Objective`. It reads `advantage`, `value_target` and the stored actions and log-probs, and
        gives `total`, `loss_objective`, the other terms and the metrics.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> network = TensorDictModule(torch.nn.Linear(3, 2), ["observation"], ["logits"])
        >>> head = {"distribution_class": OneHotCategorical, "return_log_prob": True}
        >>> actor = ProbabilisticActor(network, ["logits"], **head)
        >>> critic = ValueOperator(torch.nn.Linear(3, 1), ["observation"])
        >>> batch = actor(TensorDict(observation=torch.randn(8, 3), batch_size=[8])).detach()
        >>> batch["advantage"] = batch["value_target"] = torch.ones(8, 1)
        >>> out = o.ppo(actor, critic, entropy_coef=0.01)(batch)
        >>> out["total"].backward()
        >>> out["loss_objective"].item()
        -1.0
    """
    terms: list[Term] = [PolicyTerm(Clip(clip))]
    if critic is not None and not _is_off(value_coef):
        terms.append(ValueTerm(critic, coef=value_coef, clip=value_clip))
    if not _is_off(entropy_coef):
        terms.append(EntropyTerm(entropy_coef))
    if kl is not None:
        terms.append(KLTerm(kl, against="old"))
    return Objective(actor, terms=terms, layout=layout, filters=_after_flag(filters))


def mappo(
    actor: nn.Module | None,
    critic: nn.Module | None,
    *,
    clip: Range = 0.2,
    value_coef: Scalar = 0.5,
    value_clip: Scalar | None = None,
    entropy_coef: Scalar | Mapping[Key, Scalar] = 0.0,
    kl: KL | None = None,
    filters: Sequence[Filter] = (),
    layout: Layout = Agents(),
) -> Objective:
    """`ppo` with a ratio per agent (Yu et al., 2022). A critic that sees only its own agent makes it IPPO.

    Returns:
        An `Objective` like `ppo`'s, which looks each key up under the group of agents first.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> agents = TensorDict(log_prob=[[0.1, -0.1]], old_log_prob=[[0.0, 0.0]], batch_size=[1, 2])
        >>> agents["advantage"] = torch.tensor([[1.0, -1.0]])
        >>> o.mappo(None, None)(TensorDict(agents=agents, batch_size=[1]))["total"]
        tensor(-0.1002)
    """
    return ppo(
        actor,
        critic,
        clip=clip,
        value_coef=value_coef,
        value_clip=value_clip,
        entropy_coef=entropy_coef,
        kl=kl,
        filters=filters,
        layout=layout,
    )


def grpo(
    actor: nn.Module | None,
    *,
    clip: Range = 0.2,
    entropy_coef: Scalar = 0.0,
    kl: KL | None = None,
    correction: Weights | Sequence[Weights] | None = None,
    filters: Sequence[Filter] = (),
    reduction: str = "mean",
    layout: Layout = Tokens(),
) -> Objective:
    """Group relative policy optimisation (Shao et al., 2024), for use with `GroupAdvantage()`.

    `kl` is against the reference policy. `entropy_coef` needs the live `entropy`, which
    `TokenScorer(model, entropy=True)` writes. The paper reduces with `"sequence_mean"`, under which a token
    of a long answer counts for less.

    Returns:
        An `Objective`. It reads `token_mask`, `advantage` and `old_log_prob`, and gives `total`,
        `loss_objective`, with a `kl` `loss_kl`, and the metrics.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1, 0], [1, 0, 0]], advantage=[1.0, -4.0], batch_size=[2])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(2, 3)
        >>> o.grpo(None)(batch)["total"]
        tensor(0.6667)
    """
    policy = PolicyTerm(Clip(clip), correction=correction)
    return _on_tokens(actor, policy, entropy_coef, kl, filters, reduction, layout)


def dapo(
    actor: nn.Module | None,
    *,
    clip: Range = (0.2, 0.28),
    entropy_coef: Scalar = 0.0,
    kl: KL | None = None,
    correction: Weights | Sequence[Weights] | None = None,
    filters: Sequence[Filter] = (),
    reduction: str = "mean",
    layout: Layout = Tokens(),
) -> Objective:
    """GRPO with more room above and a mean over tokens (Yu et al., 2025).

    The paper also drops the groups whose rewards are all equal: see `FlagUniformGroups`.

    Returns:
        An `Objective`. It reads `token_mask`, `advantage` and `old_log_prob`, and gives `total`,
        `loss_objective`, with a `kl` `loss_kl`, and the metrics.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1, 0], [1, 0, 0]], advantage=[1.0, -4.0], batch_size=[2])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(2, 3)
        >>> o.dapo(None)(batch)["total"]
        tensor(0.6667)
    """
    policy = PolicyTerm(Clip(clip), correction=correction)
    return _on_tokens(actor, policy, entropy_coef, kl, filters, reduction, layout)


def dr_grpo(
    actor: nn.Module | None,
    *,
    length: float,
    clip: Range = 0.2,
    entropy_coef: Scalar = 0.0,
    kl: KL | None = None,
    correction: Weights | Sequence[Weights] | None = None,
    filters: Sequence[Filter] = (),
    layout: Layout = Tokens(),
) -> Objective:
    """GRPO without its length bias (Liu et al., 2025), for use with `GroupAdvantage(scale=None)`.

    Each answer's sum is divided by the constant `length`, usually the most tokens that an answer may have.

    Returns:
        An `Objective`. It reads `token_mask`, `advantage` and `old_log_prob`, and gives `total`,
        `loss_objective`, with a `kl` `loss_kl`, and the metrics.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1, 0], [1, 0, 0]], advantage=[1.0, -4.0], batch_size=[2])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(2, 3)
        >>> o.dr_grpo(None, length=4)(batch)["total"]
        tensor(0.2500)
    """
    check_number("length", length, above=0)
    policy = PolicyTerm(Clip(clip), correction=correction)
    return _on_tokens(actor, policy, entropy_coef, kl, filters, "sequence_sum", layout, length)


def gspo(
    actor: nn.Module | None,
    *,
    clip: Range = (3e-4, 4e-4),
    entropy_coef: Scalar = 0.0,
    kl: KL | None = None,
    correction: Weights | Sequence[Weights] | None = None,
    filters: Sequence[Filter] = (),
    reduction: str = "sequence_mean",
    layout: Layout = Tokens(),
) -> Objective:
    """One ratio per answer, the geometric mean of its tokens', in a narrow range (Zheng et al., 2025).

    Returns:
        An `Objective`. It reads `token_mask`, `advantage` and `old_log_prob`, and gives `total`,
        `loss_objective`, with a `kl` `loss_kl`, and the metrics.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1, 0], [1, 0, 0]], advantage=[1.0, -4.0], batch_size=[2])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(2, 3)
        >>> o.gspo(None)(batch)["total"]
        tensor(1.5000)
    """
    policy = PolicyTerm(Clip(clip), ratio="sequence", correction=correction)
    return _on_tokens(actor, policy, entropy_coef, kl, filters, reduction, layout)


def cispo(
    actor: nn.Module | None,
    *,
    clip: Range = (None, 4.0),
    entropy_coef: Scalar = 0.0,
    kl: KL | None = None,
    correction: Weights | Sequence[Weights] | None = None,
    filters: Sequence[Filter] = (),
    reduction: str = "mean",
    layout: Layout = Tokens(),
) -> Objective:
    """Clips the weight and keeps every token's gradient (MiniMax, 2025).

    As in the paper there is no lower bound. It publishes no upper one; the default caps the weight at 5.

    Returns:
        An `Objective`. It reads `token_mask`, `advantage` and `old_log_prob`, and gives `total`,
        `loss_objective`, with a `kl` `loss_kl`, and the metrics.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1, 0], [1, 0, 0]], advantage=[1.0, -4.0], batch_size=[2])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(2, 3)
        >>> o.cispo(None)(batch)["total"]
        tensor(-0.6667)
    """
    policy = PolicyTerm(CISPO(clip), correction=correction)
    return _on_tokens(actor, policy, entropy_coef, kl, filters, reduction, layout)


def distill(
    actor: nn.Module | None,
    *,
    clip: Range = (0.2, 0.28),
    entropy_coef: Scalar = 0.0,
    kl: KL | None = None,
    correction: Weights | Sequence[Weights] | None = None,
    filters: Sequence[Filter] = (),
    reduction: str = "mean",
    layout: Layout = Tokens(),
) -> Objective:
    """Distillation on the policy's own samples, for use with `TeacherAdvantage()`.

    It is the loss of `dapo`. At a ratio of 1 its expected gradient is that of KL(live ‖ teacher) at each
    position. `DistillTerm` learns from the teacher's likeliest tokens instead of the sampled one.

    Returns:
        An `Objective` like `grpo`'s.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(token_mask=[[1, 1]], teacher_log_prob=[[-0.5, -0.5]], batch_size=[1])
        >>> batch["log_prob"] = batch["old_log_prob"] = -torch.ones(1, 2)
        >>> o.distill(None)(o.TeacherAdvantage()(batch))["total"]
        tensor(-0.5000)
    """
    policy = PolicyTerm(Clip(clip), correction=correction)
    return _on_tokens(actor, policy, entropy_coef, kl, filters, reduction, layout)


def _on_tokens(
    actor: nn.Module | None,
    policy: PolicyTerm,
    entropy_coef: Scalar,
    kl: KL | None,
    filters: Sequence[Filter],
    reduction: str,
    layout: Layout,
    length: float | None = None,
) -> Objective:
    terms: list[Term] = [policy] if _is_off(entropy_coef) else [policy, EntropyTerm(entropy_coef)]
    if kl is not None:
        terms.append(KLTerm(kl))
    filters = _after_flag(filters)
    return Objective(actor, terms=terms, layout=layout, filters=filters, reduction=reduction, length=length)


def _after_flag(filters: Sequence[Filter]) -> list[Filter]:
    """The user's own `Drop` of the flag takes the place of the default one."""
    default, others = Drop("mask_sample", required=False), checked_filters(filters)
    own = [part for part in others if getattr(part, "reports", ()) == default.reports]
    return [*(own or [default]), *(part for part in others if part not in own)]


def _is_off(coef: object) -> bool:
    return isinstance(coef, int | float) and coef == 0
