"""Ordinary mistakes, each of which must get a message that names its cause."""

import math

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule

import objectives as o
from objectives._utils.extras import require
from tests.actors import build, build_tokens, linear

CLIP = [o.PolicyTerm(o.Clip())]

# name: (what the user wrote, given steps s and tokens t; the error; what it must say)
OPTIONS = {
    "negative clip": (
        lambda s, t: o.ppo(s.actor, s.critic, clip=-0.2),
        "clip range eps must be at least 0, got -0.2",
    ),
    "three clips": (lambda s, t: o.Clip((0.1, 0.2, 0.3)), "one distance or a pair"),
    "clip as text": (lambda s, t: o.Clip("0.2"), "must be a number, got '0.2'"),
    "the whole output": (lambda s, t: o.KL(0.1).update(s.batch), r'Pass out\["kl"\]'),
    "logits": (
        lambda s, t: o.grpo(None)(t.batch.set("log_prob", torch.ones(9, 8, 5))),
        "gathered at the token",
    ),
    "action out of range": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.set("tool", s.batch["tool"] + 4)),
        '"tool" holds an action',
    ),
    "clip as a boolean": (lambda s, t: o.Clip(True), "must be a number, got True"),
    "negative tensor": (lambda s, t: o.Clip(torch.tensor(-1.0)), "at least 0, got -1"),
    "lambda over one": (lambda s, t: o.GAE(None, gamma=1, lmbda=1.5), "lmbda must be between 0 and 1"),
    "gamma just over one": (lambda s, t: o.GAE(None, gamma=1.5, lmbda=1), "gamma must be between 0 and 1"),
    "token gamma": (lambda s, t: o.ReinforcePlusPlus(gamma=1.5), "gamma must be between 0 and 1"),
    "token lambda": (
        lambda s, t: o.TokenGAE(None, gamma=1, lmbda=1, value_lmbda=1.5),
        "value_lmbda must be between",
    ),
    "no weights": (lambda s, t: o.GDPO([]), "weights must be"),
    "no key": (lambda s, t: o.Steps(advantage=None), "advantage must be a key"),
    "filters as text": (lambda s, t: o.grpo(None, filters="overlong"), "filters must be a list"),
    "a metric twice": (
        lambda s, t: o.Objective(s.actor, terms=CLIP, filters=[o.Drop("a", required=False)] * 2)(s.batch),
        "is taken",
    ),
    "a metric called loss": (
        lambda s, t: o.ppo(
            s.actor,
            None,
            filters=[lambda view, valid: o.FilterOutput(None, {"loss_x": o.Sum(torch.ones(11))})],
        )(s.batch),
        'starts with "loss"',
    ),
    "flat token mask": (
        lambda s, t: o.grpo(None)(TensorDict(token_mask=torch.ones(2), batch_size=[2])),
        r"must be \[B, T\]",
    ),
    "clip per sample": (lambda s, t: o.Clip(torch.ones(3)), r"0-dim tensor, got a tensor with shape \[3\]"),
    "infinite bound": (lambda s, t: o.Clip(max_ratio=math.inf), "lifted with None"),
    "dual as a distance": (lambda s, t: o.Clip(dual=0.5), "dual must be greater than 1"),
    "gamma over one": (lambda s, t: o.GAE(None, gamma=99, lmbda=0.9), "gamma must be between 0 and 1"),
    "negative entropy": (
        lambda s, t: o.ppo(s.actor, None, entropy_coef=-0.01),
        "entropy coefficient must be at least 0",
    ),
    "kl as a number": (lambda s, t: o.grpo(t.actor, kl=0.04), r"kl must be a KL\(coef\), got 0.04"),
    "unknown estimator": (lambda s, t: o.KL(0.1, estimator="low_var_kl"), "'low_var_kl' is not known.*'k3'"),
    "exact and weighted": (
        lambda s, t: o.KLTerm(o.KL(0.1, estimator="exact"), weighted=True),
        "Leave weighted=False",
    ),
    "exact in the reward": (
        lambda s, t: o.ReinforcePlusPlus(kl=o.KL(0.1, estimator="exact")),
        "KL in the reward",
    ),
    "exact on tokens": (
        lambda s, t: o.ppo(t.actor, None, kl=o.KL(0.1, estimator="exact"), layout=t.layout)(t.batch),
        "needs a probabilistic actor",
    ),
    "adapting from zero": (lambda s, t: o.KL(0, adapt=o.Band(0.01)), "adaptive coef.*greater than 0"),
    "many measurements": (lambda s, t: o.KL(0.1).update(torch.ones(3)), "Take its mean"),
    "unknown reduction": (lambda s, t: o.grpo(t.actor, reduction="token_mean"), "'token_mean' is not known"),
    "idle length": (lambda s, t: o.Objective(None, terms=CLIP, length=9), "only applies to"),
    "layout class": (lambda s, t: o.ppo(s.actor, None, layout=o.Agents), "the class Agents itself"),
    "surrogate class": (lambda s, t: o.PolicyTerm(o.Reinforce), "the class Reinforce itself"),
    "surrogate as a term": (lambda s, t: o.Objective(None, terms=[o.Clip()]), r"goes into PolicyTerm"),
    "no terms": (lambda s, t: o.Objective(None, terms=[]), "terms is empty"),
    "two equal terms": (lambda s, t: o.Objective(None, terms=CLIP * 2), 'both write "loss_objective"'),
    "one filter": (lambda s, t: o.grpo(None, filters=o.Drop("a")), "filters must be a list.*got a Drop"),
    "filter as a key": (
        lambda s, t: o.grpo(None, filters=["truncated"]),
        "Each of filters.*Drop.*got 'truncated'",
    ),
    "a surrogate as a term": (lambda s, t: o.Objective(None, terms=[o.Clip()]), "^Clip is not a term"),
    "threshold as a difference": (
        lambda s, t: o.LogProbError(0.1),
        "multiplicative error, must be at least 1",
    ),
    "swapped weights": (lambda s, t: o.Correction(min_weight=2, max_weight=0.5), "Swap them"),
    "bare critic": (
        lambda s, t: o.ppo(s.actor, torch.nn.Linear(5, 1)),
        "critic must be a TensorDict module, got a Linear",
    ),
    "misspelt key name": (
        lambda s, t: o.ppo(s.actor, None).set_keys(advantge="a"),
        "advantge=, which is not a key",
    ),
    "key as a list": (lambda s, t: o.Tokens(reward=["next", "score"]), "reward must be a key"),
    "unknown head": (
        lambda s, t: o.ppo(s.actor, None, layout=o.Steps(head_masks={"mvoe": "m"})),
        '"mvoe".*"tool", "move"',
    ),
    "entropy of one head": (
        lambda s, t: o.ppo(s.actor, None, entropy_coef={"tool": 0.1})(s.batch),
        "one for each action key",
    ),
    "GAE on tokens": (lambda s, t: o.GAE(None, gamma=1, lmbda=1, layout=o.Tokens()), "use TokenGAE"),
    "zero rows a part": (
        lambda s, t: o.accumulate(o.grpo(t.actor), t.batch, micro_batch_size=0),
        "1 or more, got 0",
    ),
    "budget on steps": (
        lambda s, t: o.accumulate(o.ppo(s.actor, None), s.batch, max_tokens=9),
        "max_tokens needs layout=Tokens",
    ),
    "surrogate gives a tensor": (
        lambda s, t: o.Objective(s.actor, terms=[o.PolicyTerm(lambda x: x.ratio)])(s.batch),
        r"a Surrogate\(gain\), got a Tensor",
    ),
    "surrogate reduces": (
        lambda s, t: o.Objective(s.actor, terms=[o.PolicyTerm(lambda x: o.Surrogate(x.ratio.mean()))])(
            s.batch
        ),
        "never reduce",
    ),
    "dict for a batch": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.to_dict()),
        "must be a TensorDict.*got a dict",
    ),
    "no batch size": (lambda s, t: o.ppo(s.actor, None)(TensorDict(s.batch.to_dict())), r"batch size \[\]"),
    "list for a tensor": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.set("advantage", NonTensorStack(*range(11)))),
        '"advantage" is a list, but must be a tensor',
    ),
    "agents as steps": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.set("advantage", torch.ones(11, 3))),
        r"\[11, 3\].*layout=Agents",
    ),
    "tokens as steps": (lambda s, t: o.ppo(t.actor, None)(t.batch), r"\[9, 8\].*layout=Tokens"),
    "tokens in the batch size": (
        lambda s, t: o.grpo(None)(TensorDict(token_mask=torch.ones(2, 3), batch_size=[2, 3])),
        r"needs \[B\]",
    ),
    "shifted log-probs": (
        lambda s, t: o.grpo(t.actor)(t.batch.set("old_log_prob", torch.ones(9, 7))),
        r"\[9, 7\].*\[9, 8\].*do not shift",
    ),
    "shifted mask": (
        lambda s, t: o.grpo(t.actor)(t.batch.set("token_mask", torch.ones(9, 7))),
        r'"token_mask" has shape \[9, 7\], but must be \[9, 8\] like "tokens"',
    ),
    "log-prob per row": (
        lambda s, t: o.grpo(t.actor)(t.batch.set("old_log_prob", torch.ones(9))),
        r'"old_log_prob" has shape \[9\]',
    ),
    "integer log-probs": (
        lambda s, t: o.grpo(t.actor)(t.batch.set("old_log_prob", t.batch["tokens"])),
        "dtype torch.int64",
    ),
    "wrong dtype": (
        lambda s, t: o.ppo(s.actor.float(), None)(s.batch),
        '"observation" has dtype torch.float64.*torch.float32',
    ),
    "batch on another device": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.to("meta")),
        '"observation" is on meta.*on cpu',
    ),
    "entry on another device": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.set("advantage", s.batch["advantage"].to("meta"))),
        '"advantage" is on meta',
    ),
    "two values": (
        lambda s, t: o.ppo(s.actor, linear("observation", "state_value", 2).double())(s.batch),
        r'"state_value" has shape \[11, 2\]',
    ),
}

KEYS = {
    "no advantage": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.exclude("advantage")),
        '"advantage".*Run an advantage.*"observation"',
    ),
    "misspelt key": (
        lambda s, t: o.ppo(s.actor, None, layout=o.Steps(advantage="advantge"))(s.batch),
        'Did you mean "advantage"',
    ),
    "no observation": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.exclude("observation")),
        '"observation".*A network reads it',
    ),
    "no action": (lambda s, t: o.ppo(s.actor, None)(s.batch.exclude("tool")), '"tool" is not in the batch'),
    "no stored log-prob": (
        lambda s, t: o.ppo(s.actor, None)(s.batch.exclude("tool_log_prob")),
        "return_log_prob=True",
    ),
    "deterministic actor": (
        lambda s, t: o.ppo(TensorDictModule(torch.nn.Tanh(), ["x"], ["action"]), None),
        "actor gives no log-prob",
    ),
    "no reference": (
        lambda s, t: o.grpo(t.actor, kl=o.KL(0.1))(t.batch.exclude("ref_log_prob")),
        '"ref_log_prob".*Rescore',
    ),
    "no entropy": (
        lambda s, t: o.ppo(None, None, entropy_coef=0.1, layout=t.layout)(
            t.actor(t.batch).exclude("entropy")
        ),
        '"entropy" is not',
    ),
    "no group": (lambda s, t: o.mappo(s.actor, None)(s.batch), r'"agents".*Agents\(group='),
    "no token mask": (
        lambda s, t: o.grpo(t.actor)(t.batch.exclude("token_mask")),
        '"token_mask".*policy chose',
    ),
    "no group id": (lambda s, t: o.GroupAdvantage()(t.batch.exclude("group_id")), '"group_id".*same id'),
    "reward at the root": (
        lambda s, t: o.GroupAdvantage()(t.batch.flatten_keys()),
        r"Tokens\(reward=\.\.\.\)",
    ),
    "no flag": (
        lambda s, t: o.grpo(t.actor, filters=[o.Drop("late")])(t.batch),
        r'\("next", "late"\) or "late"',
    ),
    "no terminated": (
        lambda s, t: o.GAE(s.critic, gamma=1, lmbda=1)(s.batch.set(("next", "reward"), torch.ones(11))),
        '"terminated".*time limit',
    ),
}


@pytest.mark.parametrize("name", [*OPTIONS, *KEYS])
def test_the_message_names_the_cause(name):
    mistake, message = (OPTIONS | KEYS)[name]
    with pytest.raises(ValueError if name in OPTIONS else KeyError, match=message):
        mistake(build("composite"), build_tokens())


def test_a_misspelt_option_is_refused_by_name():
    with pytest.raises(TypeError, match="clip_eps"):
        o.ppo(None, None, clip_eps=0.1)


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r'absent_module is not installed.*"\.\[lm\]"'):
        require("absent_module.part", "lm")


def test_small_positive_options_are_no_mistake():
    parts = [o.Proportional(0.01, 0.5), o.SAPO(tau_pos=0.5, tau_neg=0.5), o.dr_grpo(None, length=1)]
    assert (parts[0].horizon, parts[1].tau_neg, parts[2].length) == (0.5, 0.5, 1)


def test_a_missing_key_is_shown_beside_the_nested_keys_that_are_there():
    setup = build("composite")
    with pytest.raises(KeyError, match=r'\("params", "tool", "logits"\), "state_value", .*"value_target"\.'):
        o.ppo(setup.actor, None)(setup.batch.exclude("advantage"))


def test_a_missing_key_is_shown_beside_entries_and_not_their_parents():
    with pytest.raises(KeyError, match=r'The batch has \("my", "own", "x"\)\.'):
        o.Whiten()(TensorDict(my={"own": {"x": torch.ones(2)}}, batch_size=[2]))


def test_a_key_that_only_the_agents_have_suggests_their_layout():
    team = TensorDict({"advantage": torch.ones(4, 3)}, [4, 3])
    batch = TensorDict(team=team, next={"advantage": torch.ones(4)}, batch_size=[4])
    with pytest.raises(KeyError, match=r'pass layout=Agents\("team"\)'):
        o.ppo(None, None)(batch)
    with pytest.raises(KeyError, match="Run an advantage module"):
        o.ppo(None, None)(batch.rename_key_(("team", "advantage"), ("team", "other")))


@pytest.mark.compiles
def test_a_missing_key_is_named_under_fullgraph_too():
    setup = build("composite")
    loss = torch.compile(o.ppo(setup.actor, setup.critic), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match='"advantage" is not in the batch'):
        loss(setup.batch.exclude("advantage"))
