import json
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from objectives import GAE, Agents, Rescore, Steps, VTrace
from objectives.networks import make_actor, make_critic
from objectives_envs import make_env

PEER = json.loads((Path(__file__).parents[1] / "data" / "more_values.json").read_text())
CASES = {case["id"]: case for case in PEER["cases"] if case["part"] == "VTrace"}
INPUTS = {name: torch.tensor(rows, dtype=torch.float64) for name, rows in PEER["inputs_steps"].items()}


def batch_of(layout):
    """Under `Agents` the three rows are three agents, each with ends of its own."""
    x = INPUTS if type(layout) is Steps else {name: rows.T.unsqueeze(0) for name, rows in INPUTS.items()}
    size = x["reward"].shape
    now = TensorDict({name: x[name] for name in ("log_prob", "old_log_prob")}, size)
    later = TensorDict(reward=x["reward"], state_value=x["next_values"], batch_size=size)
    now["state_value"], later["done"], later["terminated"] = x["values"], x["done"] > 0, x["terminated"] > 0
    if type(layout) is Steps:
        return now.set("next", later).clone()
    return TensorDict(agents=now, next={"agents": later}, batch_size=size[:2]).clone()


def results(batch, layout):
    if type(layout) is Steps:
        return [batch[key].squeeze(-1) for key in ("advantage", "value_target")]
    return [batch["agents", key][0, ..., 0].T for key in ("advantage", "value_target")]


@pytest.mark.parametrize("layout", [Steps(), Agents()], ids=["steps", "agents"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_equals_torchrl(case, layout):
    options = {name: value for name, value in case["spec"].items() if name != "name"}
    found = results(VTrace(None, None, layout=layout, **options)(batch_of(layout)), layout)
    expected = [torch.tensor(case["expected"][key], dtype=torch.float64) for key in ("advantages", "returns")]
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)


def test_unweighted_leaves_out_the_steps_own_ratio():
    weighted, plain = (
        results(VTrace(None, None, gamma=0.9, max_rho=1.5, weighted=flag)(batch_of(Steps())), Steps())
        for flag in (True, False)
    )
    rho = (INPUTS["log_prob"] - INPUTS["old_log_prob"]).exp().clamp(max=1.5)
    torch.testing.assert_close([plain[0] * rho, plain[1]], weighted)


def test_masked_steps_are_absent_whatever_they_hold():
    whole, padded = batch_of(Steps())[:, :5], batch_of(Steps())
    padded["collector", "mask"] = (torch.arange(8) < 5).expand(3, 8)
    for key in ("log_prob", "old_log_prob", "state_value", ("next", "reward")):
        padded[key][:, 5:] = torch.nan
    module = VTrace(None, None, gamma=0.9)
    for short, long in zip(results(module(whole), Steps()), results(module(padded), Steps()), strict=True):
        torch.testing.assert_close(long, torch.nn.functional.pad(short, (0, 3)))


def test_with_networks_it_is_gae_until_the_actor_changes():
    env = make_env("golf", num_envs=3, seed=0)
    actor, critic = make_actor(env), make_critic(env)
    with torch.no_grad():
        rollout = env.rollout(20, actor, break_when_any_done=False)
    module = VTrace(actor, critic, gamma=0.9, max_c=0.8)
    gae = GAE(critic, gamma=0.9, lmbda=0.8)(rollout.clone())
    torch.testing.assert_close(
        module(rollout.clone())["value_target"], gae["value_target"], atol=1e-4, rtol=0
    )

    old = Rescore(actor, into="old_log_prob")(gae)
    actor[0].heads[0].layer.bias.data += torch.tensor([1.0, 0, -1])
    stored = VTrace(None, None, gamma=0.9, max_c=0.8)(Rescore(actor, into="log_prob")(old))
    torch.testing.assert_close(module(rollout)["advantage"], stored["advantage"], atol=1e-4, rtol=0)


def test_an_empty_batch_gets_empty_results():
    assert VTrace(None, None, gamma=0.9)(batch_of(Steps())[:0])["advantage"].shape == (0, 8, 1)


@pytest.mark.parametrize("options", [{"max_rho": 0}, {"max_c": -1}, {"gamma": 2}, {"value_norm": True}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        VTrace(None, TensorDictModule(torch.nn.Identity(), ["x"], ["state_value"]), **{"gamma": 1} | options)
