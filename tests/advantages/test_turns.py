"""An episode of several turns is the same as one row, as a row for each turn, and packed (law 15)."""

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import nn

import objectives as o
from objectives.testing import check_laws
from tests.ranks import on_ranks
from tests.tools import close, f64, grad, same

REWARD, WIDTH = ("next", "reward"), 16
PER_TOKEN = ("state_value", "old_log_prob", "ref_log_prob", "log_prob")
KL = o.KL(0.3, estimator="k1")
TOOL_PAYS = {"token_mask": [[1, 1], [0, 1], [1, 1]], REWARD: f64([[0, 0], [1, 0.1], [0, 0]])}
MODULES = {
    "grpo": lambda **on: o.GroupAdvantage(**on),
    "rloo": lambda **on: o.GroupAdvantage(baseline="leave_one_out", scale="batch", **on),
    "opo": lambda **on: o.GroupAdvantage(baseline="length_weighted", scale=None, **on),
    "remax": lambda **on: o.GroupAdvantage(baseline="given", scale=None, **on),
    "maxrl": lambda **on: o.GroupAdvantage(scale="mean", **on),
    "gdpo": lambda **on: o.GDPO({REWARD: 1.0, "tidy": 0.4}, **on),
    "gae": lambda **on: o.TokenGAE(None, gamma=0.9, lmbda=0.8, kl=KL, value_lmbda=1.0, **on),
    "vapo": lambda **on: o.TokenGAE(None, gamma=1.0, lmbda=o.LengthAdaptive(0.7), **on),
    "returns": lambda **on: o.ReinforcePlusPlus(gamma=0.9, baseline="mean", kl=KL, **on),
    "dapo": lambda **on: nn.Sequential(o.OverlongPenalty(8, 6, **on), o.GroupAdvantage(**on)),
    "overlong": lambda **on: nn.Sequential(
        o.OverlongPenalty(8, 6, **on), o.ReinforcePlusPlus(gamma=0.8, **on)
    ),
}


def episodes(seed):
    """Seven episodes in three groups: one to a row, and one turn to a row with the episodes interleaved."""
    torch.manual_seed(seed)
    whole, turns = [], []
    for episode in range(7):
        row = TensorDict({key: -torch.rand(WIDTH).double() for key in PER_TOKEN})
        row.update({key: torch.zeros(WIDTH).double() for key in (REWARD, "tidy")})
        row.update({"group_id": episode % 3, "reward_baseline": torch.rand(()).double()})
        row["token_mask"], row["episode"], end = torch.zeros(WIDTH).bool(), episode, 0
        count = 1 + (episode + seed) % 3
        for turn in range(count):
            start = end + int(torch.randint(1, 3, ()))  # after the prompt, or a tool's output
            end = start + int(torch.randint(1, 4, ()))
            part = row.clone().update({"episode_id": 100 - episode, ("next", "done"): turn == count - 1})
            part["token_mask"] = (start <= torch.arange(WIDTH)) & (torch.arange(WIDTH) < end)
            part["attention_mask"] = row["attention_mask"] = torch.arange(WIDTH) < end
            row["token_mask"] |= part["token_mask"]
            for key in (REWARD, "tidy"):
                part[key] = row[key][end - 1] = torch.rand(()).double()
            turns.append((turn + torch.rand(()).item(), part))
        whole.append(row)
    return torch.stack(whole), torch.stack([part for _, part in sorted(turns, key=lambda pair: pair[0])])


def by_episode(batch, entry):
    """An entry per row or token, at the chosen tokens of each episode's one row."""
    entry = torch.where(batch["token_mask"], entry.reshape(len(batch), -1), 0)
    return torch.zeros(7, WIDTH).double().index_add(0, batch["episode"], entry)


def two_episodes(**entries):
    """[A tool call, then the right answer] and [a wrong answer]."""
    rows = {"token_mask": torch.ones(3, 2).bool(), "group_id": [0, 0, 0], "episode_id": [5, 5, 6]}
    return TensorDict({**rows, REWARD: f64([0, 1, 0]), **entries}, [3])


def test_the_tool_call_of_the_better_episode_is_reinforced():
    close(o.GroupAdvantage()(two_episodes())["advantage"], [0.7071, 0.7071, -0.7071])


def test_episode_ids_may_be_text_under_any_key_or_off():
    batch = two_episodes()
    batch["rollout"] = ["a", "b", "a"]
    named, off = o.Tokens(episode_id="rollout"), o.Tokens(episode_id=None)
    close(o.GroupAdvantage(layout=named)(batch)["advantage"], [-0.7071, 0.7071, -0.7071])
    close(o.GroupAdvantage(layout=off)(batch)["advantage"], [-0.5773, 1.1547, -0.5773])
    with pytest.raises(KeyError, match="rollout"):
        o.GroupAdvantage(layout=named)(two_episodes())


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("seed", range(3))
def test_one_row_a_row_for_each_turn_and_packed_rows_agree(name, seed):
    found = []
    for batch in episodes(seed):
        MODULES[name]()(batch)
        live = batch["log_prob"].requires_grad_()
        targets = [by_episode(batch, batch[key]) for key in ("advantage", "value_target") if key in batch]
        for stored in (batch, o.pack(batch, max_tokens=40)):
            out = o.grpo(None, kl=o.KL(0.1), reduction="mean")(stored)
            found.append([*targets, out["total"], by_episode(batch, grad(out, live))])
    for each in found[1:]:
        same(each, found[0])


def across_ranks(rank):
    whole, turns = episodes(0)
    for name, make in MODULES.items():
        wanted = by_episode(whole, make()(whole.clone())["advantage"])
        for edge in (5, len(turns)):
            mine = (turns[:edge], turns[edge:])[rank].clone()
            advantage = make(process_group=dist.group.WORLD)(mine)["advantage"]
            found = by_episode(mine, advantage) if len(mine) else torch.zeros_like(wanted)
            dist.all_reduce(found)
            torch.testing.assert_close(found, wanted, rtol=0, atol=1e-10, msg=name)


def test_an_episode_may_span_ranks(tmp_path):
    on_ranks(across_ranks, tmp_path)


def test_a_group_is_uniform_by_its_episodes_totals():
    flag = o.FlagUniformGroups()
    assert flag(two_episodes().set(REWARD, f64([0, 1, 1])))["uniform_group"].all()
    assert not flag(two_episodes().set(REWARD, f64([1, 1, 1])))["uniform_group"].any()


def test_the_length_penalty_counts_the_whole_episode_and_is_paid_once():
    close(o.OverlongPenalty(5, 4)(two_episodes())[REWARD], [0, 1 - 0.75, -0.25])


def test_returns_run_on_into_the_next_turn():
    returns = o.ReinforcePlusPlus(gamma=0.5)(two_episodes())["value_target"]
    close(returns, [[0.125, 0.25], [0.5, 1], [0, 0]])


def test_a_turn_without_a_chosen_token_passes_its_reward_back():
    batch = two_episodes(token_mask=torch.tensor([[1, 1], [0, 0], [1, 0]]).bool())
    close(o.ReinforcePlusPlus(gamma=0.5)(batch)["value_target"], [[0.5, 1], [0, 0], [0, 0]])


def test_masked_padding_rows_join_no_episode():
    batch = two_episodes(collector={"mask": [True] * 3})
    padding = batch.clone().update({REWARD: f64([9, torch.nan, 9]), ("collector", "mask"): [False] * 3})
    close(o.GroupAdvantage(scale=None)(torch.cat([batch, padding]))["advantage"], [0.5, 0.5, -0.5, 0, 0, 0])


@pytest.mark.parametrize("baseline", [[0.25, 0.25, 0.5], [0, 0.25, 0.5]])
def test_a_given_baseline_counts_once(baseline):
    batch = two_episodes(reward_baseline=f64(baseline))
    close(o.GroupAdvantage(baseline="given", scale=None)(batch)["advantage"], [0.75, 0.75, -0.5])


@pytest.mark.parametrize(
    ("module", "entries", "message"),
    [
        (o.GroupAdvantage(), {("next", "done"): [False, True, False]}, "row 2 is cut off"),
        (o.ReinforcePlusPlus(), {("next", "done"): [False, False, True]}, "row 0 is cut off"),
        (o.GroupAdvantage(), {("next", "done"): [True, True, True]}, "done more than once"),
        (o.ReinforcePlusPlus(), {("next", "done"): [True, False, True]}, "in their order"),
        (o.GroupAdvantage(), {"group_id": [0, 1, 1]}, 'several values of "group_id"'),
        (o.ReinforcePlusPlus(), {"group_id": [0, 1, 1]}, 'several values of "group_id"'),
        (o.GroupAdvantage(), TOOL_PAYS, "on a later turn's prompt"),
        (o.ReinforcePlusPlus(), TOOL_PAYS, "on a later turn's prompt"),
        (o.GroupAdvantage(baseline="given"), {"reward_baseline": f64([1, 2, 0])}, "one baseline"),
        (o.GDPO({REWARD: 1.0, "tidy": 1.0}), {"tidy": f64([torch.nan, 1, 0])}, "NaN in only some turns"),
    ],
)
def test_what_is_no_whole_episode_is_refused(module, entries, message):
    with pytest.raises(ValueError, match=message):
        module(two_episodes().update(entries))


def test_maxrl_divides_by_the_mean_and_gives_nothing_unless_it_is_positive():
    rewards = f64([1, 0, 0, 0, 0, 0, -1, -3, 0.1, 0.2, -0.3])
    groups = [0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 3]
    batch = TensorDict({"token_mask": torch.ones(11, 2), "group_id": groups, REWARD: rewards}, [11])
    close(o.GroupAdvantage(scale="mean")(batch)["advantage"], [3, -1, -1, -1] + [0] * 7, 1e-12)


@pytest.mark.parametrize("name", MODULES)
def test_check_laws_holds_each_episode_as_turns(name):
    for batch in episodes(1):
        assert check_laws(MODULES[name](), batch, laws=15).results[0].status == "holds"


def test_check_laws_finds_a_module_that_takes_a_turn_for_an_episode():
    blind = o.GroupAdvantage(layout=o.Tokens(episode_id=None))
    report = check_laws(blind, episodes(1)[0], layout=o.Tokens(), laws=15)
    assert "a row for each turn" in report.broken[0].message
