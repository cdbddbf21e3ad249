"""Small float64 set-ups on which a surrogate or a term is tried."""

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch import distributions, nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import NormalParamExtractor, ProbabilisticActor

from objectives.batch.layout import Agents, Layout, Steps, Tokens
from objectives.filters import Drop
from objectives.loss.objective import Objective
from objectives.terms import Term


def examples(
    term: Term, batch: TensorDictBase | None, layout: Layout | None
) -> dict[str, tuple[Objective, TensorDictBase]]:
    """Losses of `term` alone, each with a batch, by a name for messages."""

    def alone(actor: nn.Module | None, layout: Layout, reduction: str = "mean") -> Objective:
        filters = [Drop("mask_sample", required=False)]
        return Objective(actor, terms=[term], layout=layout, filters=filters, reduction=reduction)

    if batch is not None:
        return {"": (alone(None, layout or Steps()), batch)}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        actor, tokens = _two_heads(), _tokens()
        found = {"on steps with two heads": (alone(actor, Steps()), _steps(actor))}
        agents = TensorDict({"agents": _constants((7, 3), live=True)}, [7])
    found["on agents"] = (alone(None, Agents()), agents)
    for reduction in ("mean", "sequence_mean", "sequence_sum"):
        found[f'on tokens with reduction="{reduction}"'] = (alone(None, Tokens(), reduction), tokens)
    return found


def _two_heads() -> nn.Module:
    move = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    network = TensorDictSequential(
        TensorDictModule(nn.Linear(3, 4), ["observation"], [("params", "tool", "logits")]),
        TensorDictModule(move, ["observation"], [("params", "move", "loc"), ("params", "move", "scale")]),
    )
    return ProbabilisticActor(
        network.double(),
        in_keys=["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={
            "distribution_map": {"tool": distributions.Categorical, "move": distributions.Normal}
        },
        return_log_prob=True,
    )


def _steps(actor: nn.Module) -> TensorDictBase:
    batch = _constants((9,), live=False).set("observation", torch.randn(9, 3).double())
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        actor(batch)
        for weight in actor.parameters():  # as after some updates, so that ratios differ from 1
            weight.add_(0.1 * torch.randn_like(weight))
    return batch


def _tokens() -> TensorDictBase:
    batch = _constants((7, 6), live=True)
    batch.batch_size = [7]
    lengths = torch.tensor([[5], [2], [6], [0], [3], [1], [4]])
    return batch.set("token_mask", torch.arange(6) < lengths)


def _constants(shape: tuple[int, ...], live: bool) -> TensorDictBase:
    def noise() -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float64)

    old = -1 - noise().abs()
    batch = TensorDict({key: noise() for key in ("advantage", "value_target", "state_value")}, shape)
    batch.update({key: old + 0.3 * noise() for key in ("ref_log_prob", "generation_log_prob")})
    if live:
        batch.update({"old_log_prob": old, "log_prob": old + 0.3 * noise(), "entropy": noise().abs()})
    return batch
