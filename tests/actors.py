"""Every kind of actor that the loss must take, each with a critic and a batch that it sampled."""

import functools
from dataclasses import dataclass, field

import torch
import torch.distributions as D
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
    set_composite_lp_aggregate,
)
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torchrl import modules as rl
from torchrl.envs import ExplorationType, set_exploration_type

import objectives as o

WIDTH = 5


@dataclass
class Setup:
    actor: nn.Module
    critic: nn.Module = field(default_factory=lambda: linear("observation", "state_value", 1))
    layout: o.Layout = field(default_factory=o.Steps)
    size: tuple = (11,)
    extra: dict = field(default_factory=dict)
    batch: TensorDict = None


class Positive(nn.Linear):
    def forward(self, x):
        return (1 + nn.functional.softplus(super().forward(x))).chunk(2, -1)


class Joined(nn.Linear):
    """Conditions on an earlier discrete action, through a lookup that fails out of range."""

    def __init__(self):
        super().__init__(WIDTH, 4)
        self.embedding = nn.Embedding(4, WIDTH)

    def forward(self, observation, action):
        loc, scale = super().forward(observation + self.embedding(action)).chunk(2, -1)
        return loc, scale.exp()


class Stretch(D.AffineTransform):
    def __eq__(self, other):  # so that torch cannot cancel it in a KL
        return self is other


def stretched(loc, scale):
    """A distribution with no closed-form entropy or KL."""
    return D.TransformedDistribution(D.Normal(loc, scale), [Stretch(0.5, 2.0)])


def linear(source, target, size):
    return Module(nn.Linear(WIDTH, size), [source], [target])


def normal(source, *prefix):
    network = nn.Sequential(nn.Linear(WIDTH, 4), rl.NormalParamExtractor())
    return Module(network, [source], [(*prefix, "loc"), (*prefix, "scale")])


def single(network, kind, inputs=None, action="action", **options):
    return rl.ProbabilisticActor(
        network,
        inputs or network.out_keys,
        [action],
        distribution_class=kind,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def composite(kinds=(D.Categorical, D.Normal), group=(), nest=(), source="observation", make=None):
    params = (*group, "params")
    network = TensorDictSequential(
        linear((*group, source), (*params, "tool", "logits"), 4), normal((*group, source), *params, "move")
    )
    names = {name: (*group, *nest, name) for name in ("tool", "move")}
    options = {"distribution_map": dict(zip(names, kinds, strict=True)), "name_map": names}
    how = (
        {"distribution_class": CompositeDistribution, "distribution_kwargs": options}
        if make is None
        else {"distribution_class": make(options)}
    )
    return rl.ProbabilisticActor(network, [params], list(names.values()), return_log_prob=True, **how)


def masked(kind):
    allowed = torch.rand(11, 4) < 0.5
    allowed[:, 2] = True
    actor = single(linear("observation", "logits", 4), kind, {"logits": "logits", "mask": "allowed"})
    return Setup(actor, extra={"allowed": allowed})


def autoregressive():
    def draw(inputs, key, kind):
        return ProbabilisticTensorDictModule(inputs, [key], distribution_class=kind, return_log_prob=True)

    return Setup(
        ProbabilisticTensorDictSequential(
            linear("observation", "logits", 4),
            draw(["logits"], "tool", D.Categorical),
            Module(Joined(), ["observation", "tool"], ["loc", "scale"]),
            draw(["loc", "scale"], "move", rl.IndependentNormal),
            return_composite=True,
        )
    )


def gru(name):
    state = f"{name}_state"
    return rl.GRUModule(
        WIDTH, WIDTH, in_keys=["observation", state, "is_init"], out_keys=[name, ("next", state)]
    )


def recurrent():
    actor = single(
        TensorDictSequential(gru("memory"), linear("memory", "logits", 4)), D.Categorical, ["logits"]
    )
    critic = TensorDictSequential(gru("recall"), linear("recall", "state_value", 1))
    states = {key: torch.randn(5, 6, 1, WIDTH).double() for key in ("memory_state", "recall_state")}
    return Setup(actor, critic, size=(5, 6), extra={"is_init": torch.rand(5, 6, 1) < 0.2, **states})


def shared_trunk():
    trunk = Module(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), ["observation"], ["hidden"])
    both = rl.ActorValueOperator(
        trunk, composite(source="hidden"), rl.ValueOperator(nn.Linear(WIDTH, 1), ["hidden"])
    )
    return Setup(both.get_policy_operator(), both.get_value_operator())


def agents(actor, layout=None, **extra):
    critic = linear(("agents", "observation"), ("agents", "state_value"), 1)
    group = TensorDict({"observation": torch.randn(7, 3, WIDTH).double(), **extra}, [7, 3])
    return Setup(actor, critic, layout or o.Agents(), (7,), {"agents": group})


KINDS = {
    "categorical": lambda: Setup(single(linear("observation", "logits", 4), D.Categorical)),
    "one_hot": lambda: Setup(single(linear("observation", "logits", 4), rl.OneHotCategorical)),
    "masked": lambda: masked(rl.MaskedCategorical),
    "masked_one_hot": lambda: masked(rl.MaskedOneHotCategorical),
    "unsummed_normal": lambda: Setup(single(normal("observation"), D.Normal), size=(4, 5)),
    "independent_normal": lambda: Setup(single(normal("observation"), rl.IndependentNormal)),
    "tanh_normal": lambda: Setup(single(normal("observation"), rl.TanhNormal, low=-2.0, high=3.0)),
    "beta": lambda: Setup(
        single(Module(Positive(WIDTH, 4), ["observation"], ["concentration1", "concentration0"]), D.Beta)
    ),
    "no_closed_form": lambda: Setup(composite((D.Categorical, stretched))),
    "composite": lambda: Setup(composite()),
    "nested": lambda: Setup(composite((rl.OneHotCategorical, rl.TanhNormal), nest=("action",)), size=(4, 5)),
    "aggregated": lambda: Setup(composite(nest=("action",))),
    "partial": lambda: Setup(
        composite(make=lambda options: functools.partial(CompositeDistribution, **options))
    ),
    "opaque": lambda: Setup(
        composite(make=lambda options: lambda params: CompositeDistribution(params, **options))
    ),
    "head_masks": lambda: Setup(
        composite(), layout=o.Steps(head_masks={"move": "moved"}), extra={"moved": torch.rand(11) < 0.6}
    ),
    "autoregressive": autoregressive,
    "recurrent": recurrent,
    "shared_trunk": shared_trunk,
    "agents": lambda: agents(
        single(normal(("agents", "observation"), "agents"), rl.TanhNormal, action=("agents", "action"))
    ),
    "agents_composite": lambda: agents(composite(group=("agents",))),
    "agents_aggregated": lambda: agents(composite(group=("agents",))),
    "agents_masked": lambda: agents(
        composite(group=("agents",)), o.Agents(mask="alive"), alive=torch.rand(7, 3) < 0.7
    ),
}


def build(kind, drift=0.1, dtype=torch.float64):
    """A set-up whose weights have moved by `drift` since it sampled its batch."""
    with set_composite_lp_aggregate(kind.endswith("aggregated")), torch.no_grad():
        setup = KINDS[kind]()
        networks = nn.ModuleList([setup.actor, setup.critic]).to(dtype)
        batch = TensorDict({"observation": torch.randn(*setup.size, WIDTH), **setup.extra}, setup.size)
        batch = batch.apply(lambda entry: entry.to(dtype) if entry.is_floating_point() else entry)
        with set_exploration_type(ExplorationType.RANDOM), rl.set_recurrent_mode(True):
            setup.critic(setup.actor(batch))
        group = batch.get("agents", batch)
        for key in ("advantage", "value_target"):
            group[key] = torch.randn(*group.shape, 1, dtype=dtype)
        for weight in networks.parameters():
            weight += drift * torch.randn_like(weight)
    setup.batch = batch
    return setup


class TokenModel(nn.Module):
    """A causal toy: each token is predicted from the running sum of the real tokens before it."""

    def __init__(self, outputs):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, WIDTH), nn.Linear(WIDTH, outputs)

    def outputs(self, tokens, attention_mask, position_ids):
        seen = self.embedding(tokens) * attention_mask.unsqueeze(-1)
        earlier = torch.ones(tokens.shape[1], tokens.shape[1], device=tokens.device).tril(-1)
        if position_ids is not None:
            sequence = ((position_ids == 0) & attention_mask.bool()).cumsum(1)
            earlier = earlier * (sequence[:, :, None] == sequence[:, None, :])
        return self.head((earlier.to(seen.dtype) @ seen).tanh())

    def forward(self, tokens, attention_mask, position_ids=None):
        out = self.outputs(tokens, attention_mask, position_ids)
        if out.shape[-1] == 1:
            return out.squeeze(-1)
        return D.Categorical(logits=out).log_prob(tokens), D.Categorical(logits=out).entropy()


def build_tokens(drift=0.3, rows=9, width=8, dtype=torch.float64):
    """Ragged answers with left padding, holes and one empty row, in interleaved groups."""
    reads = ["tokens", "attention_mask", "position_ids"]
    actor, critic = (
        Module(TokenModel(9), reads, ["log_prob", "entropy"]),
        Module(TokenModel(1), reads, ["state_value"]),
    )
    networks = nn.ModuleList([actor, critic]).to(dtype)
    columns, start = torch.arange(width), torch.randint(0, 3, (rows, 1))
    attention = (columns >= start) & (columns < torch.randint(5, width + 1, (rows, 1)))
    chosen = attention & (columns > start) & ((torch.rand(rows, width) < 0.8) | (columns == 4))
    chosen[3:4] = False
    batch = TensorDict(
        {"tokens": torch.randint(0, 9, (rows, width)), "attention_mask": attention, "token_mask": chosen},
        [rows],
    )
    with torch.no_grad():
        old = critic(actor(batch)).pop("log_prob")
        for weight in networks.parameters():
            weight += drift * torch.randn_like(weight)
    batch.update({key: old + 0.3 * torch.randn_like(old) for key in ("ref_log_prob", "generation_log_prob")})
    batch.update(
        {"old_log_prob": old, "value_target": torch.randn_like(old), "group_id": torch.arange(rows) % 3}
    )
    batch.update(
        {
            "advantage": torch.randn(rows, dtype=dtype),
            "next": {"reward": torch.randint(0, 3, (rows,)).to(dtype)},
        }
    )
    return Setup(actor, critic, o.Tokens(), (rows,), batch=batch.exclude("entropy"))


class Student(TokenModel):
    def forward(self, tokens, attention_mask, position_ids, ids):
        log_probs = self.outputs(tokens, attention_mask, position_ids).log_softmax(-1)
        return log_probs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), log_probs.gather(-1, ids)


def with_teacher(setup):
    """Stores a teacher's three likeliest tokens in a token set-up, and gives it an actor that scores them."""
    top = (2 * torch.randn(*setup.batch["tokens"].shape, 9)).double().log_softmax(-1).topk(3)
    setup.batch.update({"teacher_topk_log_prob": top.values, "teacher_topk_ids": top.indices})
    reads = ["tokens", "attention_mask", "position_ids", "teacher_topk_ids"]
    setup.actor = Module(Student(9).double(), reads, ["log_prob", "topk_log_prob"])
    return setup
