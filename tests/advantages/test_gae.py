import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import value as estimators
from torchrl.objectives.value import GAE as TorchRLGAE

import objectives as o
from objectives.functional.scan import discounted_sum
from tests.actors import WIDTH, gru, linear
from tests.tools import close, f64, same
from tests.versions import drop_ins


def steps(reward, value, next_value, done=None, terminated=None, **root):
    never = [0] * len(reward)
    after = {"reward": f64(reward), "state_value": f64(next_value)}
    after |= {"done": f64(done or never) > 0, "terminated": f64(terminated or never) > 0}
    return TensorDict({"state_value": f64(value), "next": after, **root}, [len(reward)])


def rollout(*size, agents=()):
    done = torch.rand(*size, 1) < 0.15
    seen = torch.randn(*size[:-1], size[-1] + 1, *agents, WIDTH).double()
    now, later = seen.narrow(len(size) - 1, 0, size[-1]), seen.narrow(len(size) - 1, 1, size[-1])
    final = torch.where(done.view(*size, *[1] * (len(agents) + 1)), torch.randn_like(later), later)
    after = {"observation": final, "reward": torch.randn(*size, 1).double(), "done": done}
    after["terminated"] = done & (torch.rand(*size, 1) < 0.5)
    return TensorDict({"observation": now, "next": after}, size)


def critic():
    return linear("observation", "state_value", 1).double()


@pytest.mark.parametrize(("terminated", "expected"), [(0, [3.5, 2.5]), (1, [0.26, -2.0])])
def test_truncation_bootstraps_and_termination_does_not(terminated, expected):
    batch = steps([1, 1, 9], [2, 3, -1], [3, 5, 9], done=[0, 1, 0], terminated=[0, terminated, 0])
    o.GAE(None, gamma=0.9, lmbda=0.8)(batch)
    close(batch["advantage"][:2], expected)
    close(batch["value_target"][:2], f64(expected) + f64([2, 3]))
    assert batch["advantage"].shape == (3, 1)


def test_the_value_after_a_termination_may_be_nan():
    batch = steps([1], [2], [math.nan], done=[1], terminated=[1])
    close(o.GAE(None, gamma=0.9, lmbda=0.8)(batch)["advantage"], [-1])


BORDERS = {
    "truncation": {"done": [0, 1, 0, 0]},
    "ids": {"collector": {"traj_ids": torch.tensor([0, 0, 1, 1])}},
    "is_init": {"is_init": torch.tensor([True, False, True, False])},
}


@pytest.mark.parametrize("border", BORDERS)
def test_nothing_leaks_across_a_trajectory_border(border):
    advantage = o.GAE(None, gamma=0.5, lmbda=1.0)
    close(
        advantage(steps([1, 1, 10, 10], [0] * 4, [0, 2, 0, 4], **BORDERS[border]))["advantage"],
        [2, 2, 16, 12],
    )
    spoilt = advantage(steps([1, 1, 10, math.nan], [0] * 4, [0, 2, 0, 4], **BORDERS[border]))["advantage"]
    close(spoilt[:2], [2, 2])
    assert spoilt[2:].isnan().all()


def test_masked_steps_are_absent():
    mask = {"mask": torch.tensor([True, True, False, True])}
    batch = steps([1, 1, math.nan, 5], [0, 0, math.inf, 1], [0, 2, math.nan, 4], collector=mask)
    o.GAE(None, gamma=0.5, lmbda=1.0)(batch)
    close(batch["advantage"], [2, 2, 0, 6])
    close(batch["value_target"], [2, 2, 0, 7])


@pytest.mark.parametrize("size", [(37,), (3, 70), (2, 3, 17), (40, 1)])
def test_equals_torchrls(size):
    batch, value = rollout(*size), critic()
    theirs = TorchRLGAE(gamma=0.875, lmbda=0.75, value_network=value, vectorized=False)(batch.clone())
    ours = o.GAE(value, gamma=0.875, lmbda=0.75)(batch)
    assert ours is batch
    for key in ("advantage", "value_target", "state_value", ("next", "state_value")):
        same(ours[key], theirs[key])
        assert not ours[key].requires_grad


def test_time_is_the_dimension_of_that_name():
    batch, advantage = rollout(3, 9), o.GAE(critic(), gamma=0.9, lmbda=0.8)
    turned = batch.clone().transpose(0, 1).refine_names("time", None)
    same(advantage(turned)["advantage"].transpose(0, 1), advantage(batch)["advantage"])


def test_a_flat_batch_and_sampled_slices_give_each_piece_its_own_advantages():
    batch, advantage = rollout(4, 12), o.GAE(critic(), gamma=0.9, lmbda=0.8)
    batch["next", "done"] = batch["next", "terminated"] = torch.zeros(4, 12, 1, dtype=torch.bool)
    batch["collector", "traj_ids"] = torch.arange(4)[:, None].expand(4, 12)
    same(advantage(batch.reshape(-1))["advantage"].view(4, 12, 1), advantage(batch.clone())["advantage"])
    sampler = SliceSampler(slice_len=5, traj_key=("collector", "traj_ids"))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(48), sampler=sampler, batch_size=40)
    buffer.extend(batch.reshape(-1))
    flat = buffer.sample()
    same(advantage(flat.clone())["advantage"].view(8, 5, 1), advantage(flat.reshape(8, 5))["advantage"])


@pytest.mark.parametrize("size", [(2, 9), (3,)])
def test_a_team_reward_equals_its_copy_per_agent_and_torchrls(size):
    batch = rollout(*size, agents=(3,))
    for step in (batch, batch["next"]):
        step["agents"] = TensorDict({"observation": step.pop("observation")}, [*size, 3])
    value = linear(("agents", "observation"), ("agents", "state_value"), 1).double()
    advantage = o.GAE(value, gamma=0.875, lmbda=0.75, layout=o.Agents())
    copied = batch.clone()
    for key in ("reward", "done", "terminated"):
        copied["next", "agents", key] = copied["next"].pop(key).unsqueeze(-2).expand(*size, 3, 1)
    drop_ins()  # an older TorchRL has no such estimator
    peer = estimators.MultiAgentGAE(gamma=0.875, lmbda=0.75, value_network=value, vectorized=False)
    peer.set_keys(value=("agents", "state_value"))
    expected = peer(batch.clone())["advantage"]
    same(advantage(batch)["agents", "advantage"], expected)
    same(advantage(copied)["agents", "advantage"], expected)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("stored_state", [False, True])
def test_a_recurrent_critic_values_each_state_as_stepping_through_would(flat, stored_state):
    value = TensorDictSequential(gru("recall"), linear("recall", "state_value", 1)).double()
    batch = rollout(3, 10)
    done = batch["next", "done"]
    batch["is_init"] = torch.cat([torch.full_like(done[:, :1], not stored_state), done[:, :-1]], 1)
    batch["collector", "traj_ids"] = batch["is_init"].squeeze(-1).cumsum(1) + 100 * torch.arange(3)[:, None]
    batch["collector", "mask"] = torch.arange(10) < torch.tensor([[10], [7], [10]])
    state, states, values, next_values = torch.randn(3, 1, WIDTH).double() * stored_state, [], [], []
    with torch.no_grad(), set_recurrent_mode(False):
        for step in batch.clone().unbind(1):
            states.append(state * ~step["is_init"][..., None])
            values.append(value(step.set("recall_state", state))["state_value"])
            state = step["next", "recall_state"]
            next_values.append(
                value(step["next"].copy().set("is_init", step["is_init"] & False))["state_value"]
            )
    expected = batch.clone().update(
        {"state_value": torch.stack(values, 1), ("next", "state_value"): torch.stack(next_values, 1)}
    )
    if stored_state:
        batch["recall_state"] = torch.stack(states, 1)
    found = o.GAE(value, gamma=0.9, lmbda=0.8)(batch.reshape(-1) if flat else batch)["advantage"]
    same(found.view(3, 10, 1), o.GAE(None, gamma=0.9, lmbda=0.8)(expected)["advantage"])


SHORT_ROWS = [(3, length) for length in (1, 2, 3, 4, 5, 16, 17, 31, 32, 33)]


@pytest.mark.parametrize("shape", [*SHORT_ROWS, (1, 1031), (2100, 32), (2001, 33), (1013, 65), (71, 1001)])
@pytest.mark.parametrize("walls", [0, 0.02])
@pytest.mark.parametrize("way", ["dense", "transposed", "beside a NaN"])
def test_the_scan_equals_the_recursion(shape, walls, way):
    x, decay = torch.randn(shape).double(), torch.rand(shape).double() ** 0.005 * (torch.rand(shape) > walls)
    expected = x.clone()
    for t in reversed(range(shape[1] - 1)):
        expected[:, t] += decay[:, t] * expected[:, t + 1]
    if way == "transposed":
        x, decay = x.t().contiguous().t(), decay.t().contiguous().t()
    if way == "beside a NaN":
        x, decay = (torch.cat([each, torch.full_like(each[:1], math.nan)]) for each in (x, decay))
    before = x.clone(), decay.clone()
    found = discounted_sum(x, decay)
    same(found[: shape[0]], expected)
    assert found.stride() == x.stride() or 1 in shape
    torch.testing.assert_close((x, decay), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", [o.GAE, o.TokenGAE])
def test_gamma_and_lambda_in_half_precision_are_multiplied_in_full(kind):
    batch = steps([0, 1], [0, 0], [0, 0])
    if kind is o.TokenGAE:
        batch = TensorDict(
            token_mask=[[1, 1]], state_value=[[0.0, 0]], next={"reward": [1.0]}, batch_size=[1]
        )
    one = torch.ones((), dtype=torch.bfloat16)
    for gamma, lmbda in ((0.998, one), (one, 0.998)):
        close(kind(None, gamma=gamma, lmbda=lmbda)(batch)["advantage"].flatten()[0], 0.998)


def test_the_scan_ignores_numpys_error_settings():
    with np.errstate(all="raise"):
        close(discounted_sum(torch.ones(2000), torch.tensor(0.5))[:1].double(), [2])


def test_the_scan_takes_bfloat16_and_a_subclass():
    for x in (torch.ones(3).bfloat16(), torch.ones(3).as_subclass(type("Own", (torch.Tensor,), {}))):
        found = discounted_sum(x, torch.full_like(x, 0.5))
        assert found.tolist() == [1.75, 1.5, 1] and (type(found), found.dtype) == (type(x), x.dtype)


def test_rows_may_share_their_decays():
    close(discounted_sum(f64([[1, 2], [3, 4]]), f64([0.5, 0.9])), [[2, 2], [5, 4]])


@pytest.mark.parametrize("wide", [None, ("next", "reward"), "state_value", ("next", "state_value")])
@pytest.mark.parametrize("after_the_end", [-7.0, math.inf, math.nan])
def test_the_widest_input_gives_the_dtype_and_no_input_changes(wide, after_the_end):
    batch = steps([1, 1], [2, 3], [3, after_the_end], terminated=[0, 1])
    batch = batch.apply(lambda entry: entry.float() if entry.is_floating_point() else entry)
    if wide:
        batch[wide] = batch[wide].double()
    before = batch.clone()
    found = o.GAE(None, gamma=torch.tensor(0.9), lmbda=0.8)(batch)["advantage"]
    close(found, [0.26, -2.0])
    assert found.dtype is (torch.float64 if wide else torch.float32)
    after = batch.exclude("advantage", "value_target")
    torch.testing.assert_close(after.to_dict(), before.to_dict(), rtol=0, atol=0, equal_nan=True)


def test_an_empty_batch_gets_empty_advantages():
    assert o.GAE(critic(), gamma=0.9, lmbda=0.8)(rollout(2, 3)[:0])["advantage"].shape == (0, 3, 1)


def test_one_agents_end_does_not_restart_a_recurrent_critic_that_the_team_shares():
    value = TensorDictSequential(gru("recall"), linear("recall", "state_value", 1)).double()
    batch = rollout(2, 5).set("is_init", torch.zeros(2, 5, 1, dtype=torch.bool))
    batch["next", "observation"][:, :-1] = batch["observation"][:, 1:]
    batch["next", "done"] = batch["next", "terminated"] = batch["is_init"].clone()
    batch["is_init"][:, 0] = True
    expected = o.GAE(value, gamma=0.9, lmbda=0.8)(batch.clone())["advantage"]
    batch["agents"] = TensorDict(alive=torch.ones(2, 5, 3, dtype=torch.bool), batch_size=[2, 5, 3])
    batch["agents", "alive"][:, 2:, 0] = False
    same(
        o.GAE(value, gamma=0.9, lmbda=0.8, layout=o.Agents(mask="alive"))(batch)["agents", "advantage"][
            :, :, 1
        ],
        expected,
    )


@pytest.mark.compiles
def test_a_discounted_sum_compiles_whole_and_keeps_its_walls():
    compiled = torch.compile(discounted_sum, backend="eager", fullgraph=True)
    close(compiled(f64([1, 2, math.nan]), f64([0.5, 0, 0.5]))[:2], [2, 2])


def test_a_team_that_is_terminated_has_no_future_unless_an_agent_is_itself_cut_off():
    cut = torch.tensor([[False, True]])
    own = {
        "reward": torch.ones(1, 2),
        "state_value": torch.full([1, 2], 10.0),
        "done": cut,
        "terminated": cut & False,
    }
    after = {"agents": TensorDict(own, [1, 2]), "done": [True], "terminated": [True]}
    batch = TensorDict(
        agents=TensorDict(state_value=torch.zeros(1, 2), batch_size=[1, 2]), next=after, batch_size=[1]
    )
    targets = o.GAE(None, gamma=0.5, lmbda=1.0, layout=o.Agents())(batch)["agents", "value_target"]
    assert targets.flatten().tolist() == [1, 1 + 0.5 * 10]
