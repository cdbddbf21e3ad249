"""Law 15: an episode is the same however it is stored."""

import functools
import math

import pytest
import torch
import torch.distributions as D
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack, pad_sequence
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import modules as rl
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, MultiStep, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import (
    CatFrames,
    GymEnv,
    InitTracker,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
    VecNormV2,
    VmasEnv,
)
from torchrl.objectives.value import GAE as TorchRLGAE

import objectives as o
from objectives.testing import check_laws
from objectives_envs import Golf
from tests import rollouts
from tests.actors import single
from tests.rollouts import by_hand, collect, counted_pole, gym, pole_actor, roll, value_of
from tests.tools import close, same
from tests.versions import ClipPPOLoss, drop_ins

pytestmark = pytest.mark.filterwarnings("ignore")
GAMMA, LMBDA = 0.875, 0.75


def gae(critic, **options):
    return o.GAE(critic, **{"gamma": GAMMA, "lmbda": LMBDA} | options)


def unnamed(batch):
    batch = batch.copy()
    batch.names = None
    return batch


def one_agent(seed):
    actor = pole_actor()
    return (
        roll(gym("CartPole-v1", 3, seed=seed, max_episode_steps=13), actor, 20),
        actor,
        value_of(4),
        o.Steps(),
    )


def collected(seed):
    actor = pole_actor()
    return collect(counted_pole(3, seed=seed), actor, 20, skip=1), actor, value_of(4), o.Steps()


def many_agents(seed):
    pytest.importorskip("vmas")
    env = VmasEnv("balance", num_envs=3, max_steps=7, seed=seed, continuous_actions=False, n_agents=3)
    seen = ("agents", "observation")
    actor = single(
        Module(nn.Linear(16, 9), [seen], [("agents", "logits")]), D.Categorical, action=("agents", "action")
    )
    return roll(env, actor, 12), actor, value_of(16, seen, ("agents", "state_value")), o.Agents()


def in_turns(seed, groups=None):
    groups = groups or {"players": ["x", "o"]}
    name, env = next(iter(groups)), rollouts.tic_tac_toe(groups, toll=0.1)
    actors = [
        single(
            Module(nn.Linear(9, 9), [(g, "observation")], [(g, "logits")]),
            D.Categorical,
            action=(g, "action"),
        )
        for g in groups
    ]
    rows = torch.stack([roll(env, TensorDictSequential(*actors), 19) for _ in range(3)])
    return rows, actors[0], value_of(9, (name, "observation"), (name, "state_value")), o.Agents(name)


def with_memory(seed):
    env, actor, critic = rollouts.recurrent(seed=seed)
    return collect(env, TensorDictSequential(actor, critic), 20, skip=1), actor, critic, o.Steps()


MAKERS = {
    "one agent": one_agent,
    "collected": collected,
    "many agents": many_agents,
    "in turns": in_turns,
    "in turns, a group each": lambda seed: in_turns(seed, {"o": ["o"], "x": ["x"]}),
    "recurrent": with_memory,
}


@functools.cache
def made(kind, seed):
    """A `[B, T]` rollout with each step's place, its networks and layout, and the plain loop's inputs."""
    torch.manual_seed(seed)
    batch, actor, critic, layout = MAKERS[kind](seed)
    batch = batch.contiguous().set("place", 1 + torch.arange(batch.numel()).view(batch.shape))
    value, view = critic.out_keys[-1], o.BatchView(batch, layout)
    drift = 0.5 * torch.randn(view.shape)  # as if another policy had acted

    def entry(key):
        return batch[view.find(key)].reshape(*batch.shape, -1)

    with torch.no_grad(), rl.set_recurrent_mode(False):  # one step at a time, each from its stored state
        values = [critic(each.copy())[value].reshape(*batch.shape, -1) for each in (batch, batch["next"])]
    batch["behaviour"] = (entry("action_log_prob").view(view.shape) - drift).detach()
    rows = {name: entry(("next", name)) for name in ("reward", "done", "terminated")}
    rows |= {"value": values[0], "next_value": values[1], "ratio": drift.exp().reshape(*batch.shape, -1)}
    rows["acts"] = entry("mask") if view.find("mask") else torch.ones((), dtype=torch.bool)
    return batch, actor, critic, layout, rows


def shuffled(batch):
    return batch.reshape(-1)[torch.randperm(batch.numel())]


STORED = {
    "as it is": lambda batch: batch,
    "without names": unnamed,
    "flattened": lambda batch: batch.reshape(-1),
    "flattened, without ids": lambda batch: batch.reshape(-1).exclude("collector"),
    "joined": lambda batch: torch.cat([batch[2], batch[0], batch[1]]).exclude("collector"),
    "joined along time": lambda batch: torch.cat([batch[1:2], batch[:1], batch[2:]], 1).exclude("collector"),
    "time first": lambda batch: unnamed(batch.transpose(0, 1)).contiguous(),
    "split": split_trajectories,
    "split, without a collector": lambda batch: split_trajectories(batch.exclude("collector")),
    "split and flattened": lambda batch: split_trajectories(batch).reshape(-1),
}


def in_place(batch, key, like):
    """What the batch holds under `key`, back in the original order and without padding."""
    places = batch["place"].reshape(-1)
    return batch[key].reshape(len(places), -1)[places.argsort()][(places == 0).sum() :].view(like.shape)


@pytest.mark.parametrize("storage", STORED)
@pytest.mark.parametrize("kind", MAKERS)
@settings(max_examples=2, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 1), gamma=st.floats(0.5, 1), lmbda=st.floats(0.1, 1), max_c=st.floats(0.5, 2))
def test_every_module_equals_a_loop_over_whole_episodes(kind, storage, seed, gamma, lmbda, max_c):
    if kind == "recurrent":
        drop_ins()  # on an older TorchRL this critic is refused
    original, actor, critic, layout, rows = made(kind, seed)
    batch = STORED[storage](original)
    advantage, target = (layout.places(key)[0] for key in ("advantage", "value_target"))
    module = o.GAE(critic, gamma=gamma, lmbda=lmbda, layout=layout)
    if (kind, storage) == ("recurrent", "time first"):
        with pytest.raises(ValueError, match="needs time last"):
            module(batch.clone())
        return
    expected, acts = by_hand(rows, gamma, lmbda), rows["acts"].expand(rows["value"].shape)
    found = module(batch.clone())
    same(in_place(found, advantage, expected), expected, 1e-4)
    same(in_place(found, target, expected), (expected + rows["value"]) * acts, 1e-4)
    stored = o.GAE(None, gamma=gamma, lmbda=lmbda, layout=layout)(found.clone())
    same(in_place(stored, advantage, expected), expected, 1e-4)

    errors = in_place(o.TDError(critic, layout=layout)(found.clone()), "td_error", expected[..., 0])
    same(errors, expected.abs().sum(-1) / acts.sum(-1).clamp_min(1), 1e-4)
    white = in_place(o.Whiten(layout=layout)(found), advantage, expected)
    for agent in range(expected.shape[-1]):
        own = expected[..., agent][acts[..., agent]]
        same(white[..., agent][acts[..., agent]], (own - own.mean()) / own.std(), 1e-3)

    other = layout.with_keys(old_log_prob="behaviour")
    traced = o.VTrace(actor, critic, gamma=gamma, max_rho=1.5, max_c=max_c, layout=other)(batch.clone())
    x = by_hand(rows, gamma, None, lambda ratio: (min(ratio, 1.5), min(ratio, max_c)))
    same(in_place(traced, target, x), (x + rows["value"]) * acts, 1e-3)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize(
    "mix",
    [
        shuffled,
        lambda batch: shuffled(batch)[:16],
        lambda batch: shuffled(batch).reshape(batch.shape),
        lambda batch: batch[:, torch.randperm(batch.shape[1])],
        lambda batch: batch[:, torch.arange(batch.shape[1]).flip(0)],
        lambda batch: batch.transpose(0, 1).reshape(-1),
    ],
)
def test_steps_out_of_order_are_refused(kind, ids, mix):
    batch, actor, critic, layout, _ = made(kind, 0)
    stored = gae(critic, layout=layout)(batch.clone() if ids else batch.exclude("collector").clone())
    modules = (
        gae(critic, layout=layout),
        gae(None, layout=layout),
        o.VTrace(actor, critic, gamma=0.9, layout=layout),
    )
    for module in modules:
        with pytest.raises(ValueError, match=r"not in time order|end to end"):
            module(mix(stored))


@pytest.mark.parametrize("kind", MAKERS)
def test_check_laws_tries_law_15(kind):
    batch, actor, critic, layout, _ = made(kind, 0)
    batch, module = (
        torch.cat([batch, batch[:1]]),
        nn.Sequential(gae(critic, layout=layout), o.Whiten(layout=layout)),
    )
    assert check_laws(module, batch, laws=15).results[0].status == "holds"
    report = check_laws(o.ppo(actor, critic, layout=layout), module(batch), advantage=module, laws=15)
    assert report.results[0].status == "holds", report


def test_check_laws_finds_that_torchrls_gae_breaks_law_15():
    batch, _, critic, _, _ = made("one agent", 0)
    (result,) = check_laws(TorchRLGAE(gamma=0.9, lmbda=0.8, value_network=critic), batch).broken
    assert result.law == 15 and "flattening" in result.message


def test_flattened_golf_has_the_advantages_of_its_rows_also_from_values_alone():
    env = Golf(8)
    batch, advantage = roll(env, None, 16), gae(value_of(env.observation_spec["observation"].shape[-1]))
    expected = advantage(batch.clone())
    same(advantage(batch.reshape(-1))["advantage"], expected["advantage"].view(-1, 1), 1e-5)
    values = expected.select(*gae(None).in_keys)
    same(gae(None)(values.reshape(-1))["advantage"], expected["advantage"].view(-1, 1), 1e-5)
    same(gae(None)(unnamed(values.transpose(0, 1)))["advantage"], expected["advantage"].transpose(0, 1), 1e-5)
    with pytest.raises(ValueError, match="not in time order"):
        gae(None)(shuffled(values))


def test_where_states_repeat_a_flat_batch_needs_ids_or_a_step_count():
    critic = Module(nn.Embedding(16, 1), ["observation"], ["state_value"])
    batch = torch.stack([roll(gym("FrozenLake-v1", 0, seed=seed), None, 15) for seed in range(6)])
    expected = gae(critic)(batch.clone())["advantage"].view(-1, 1)
    with pytest.raises(ValueError, match=r'Its states repeat.*"traj_ids"'):
        gae(critic)(batch.reshape(-1))
    batch["traj_ids"] = torch.arange(6)[:, None].expand(6, 15)
    same(gae(critic)(batch.reshape(-1))["advantage"], expected, 1e-6)


def test_slices_are_pieces_and_single_steps_from_a_buffer_are_refused():
    batch, _, critic, _, _ = made("collected", 0)
    sampler = SliceSampler(slice_len=4, traj_key=("collector", "traj_ids"), truncated_key=None)
    slices, steps = (
        TensorDictReplayBuffer(storage=LazyTensorStorage(60), sampler=s) for s in (sampler, None)
    )
    for buffer in (slices, steps):
        buffer.extend(batch.reshape(-1))
    flat = slices.sample(48)
    drop_ins()  # an older sampler does not mark where a slice begins, so two that meet are one piece
    same(
        gae(critic)(flat.clone())["advantage"].view(12, 4, 1),
        gae(critic)(flat.reshape(12, 4))["advantage"],
        1e-6,
    )
    for size in (2, 3, 40):
        with pytest.raises(ValueError, match="not in time order"):
            gae(critic)(steps.sample(size))


@pytest.mark.parametrize("loss", [o.ppo, ClipPPOLoss])
def test_the_padding_of_split_trajectories_is_not_trained_on(loss):
    actor, critic = pole_actor(), value_of(4)
    whole = gae(critic)(roll(gym("CartPole-v1", 0), actor, 200))
    split = gae(critic)(split_trajectories(whole))
    assert split.numel() > 200 and o.ppo(actor, critic)(split)["num_valid"] == 200
    for key in ("loss_objective", "loss_critic"):
        same(loss(actor, critic)(split)[key], loss(actor, critic)(whole)[key], 1e-5)


@pytest.mark.parametrize("groups", [{"players": ["x", "o"]}, {"x": ["x"], "o": ["o"]}])
@pytest.mark.parametrize(
    ("gamma", "x", "o_"), [(1.0, [1, 1, 1], [-1, -1]), (0.5, [0.25, 0.5, 1], [-0.5, -1])]
)
def test_a_waiting_player_is_paid_for_its_last_move(groups, gamma, x, o_):
    script = iter([0, 3, 1, 4, 2])

    def play(tensordict):
        cell = next(script)
        return tensordict.update(
            {(name, "action"): torch.full((len(some),), cell) for name, some in groups.items()}
        )

    game, found = rollouts.tic_tac_toe(groups).rollout(9, play), {}
    for name, players in groups.items():
        nothing = Module(lambda seen: 0 * seen[..., :1], [(name, "observation")], [(name, "state_value")])
        o.GAE(nothing, gamma=gamma, lmbda=1.0, layout=o.Agents(name))(game)
        for index, player in enumerate(players):
            found[player] = game[name, "advantage"][:, index, 0][game[name, "mask"][:, index]].tolist()
    assert found == {"x": x, "o": o_}


@pytest.mark.parametrize("kind", [o.GAE, o.VTrace])
def test_steps_that_span_several_are_refused(kind):
    actor, ten = pole_actor(), Module(lambda seen: 0 * seen[..., :1] + 10, ["observation"], ["state_value"])
    module = gae(ten, gamma=0.9) if kind is o.GAE else o.VTrace(actor, ten, gamma=0.9)
    batch = collect(gym("CartPole-v1", 2, max_episode_steps=5), actor, 8)
    close(module(MultiStep(0.9, 1)(batch))["advantage"], torch.zeros(2, 8))
    with pytest.raises(ValueError, match="MultiStep"):
        module(MultiStep(0.9, 3)(batch))


@pytest.mark.parametrize("how", ["compact", "NaN"])
@pytest.mark.parametrize("flat", [False, True])
def test_a_next_observation_that_is_lost_is_replaced_by_the_steps_own(how, flat):
    actor, critic = pole_actor(), value_of(4)
    batch = collect(gym("CartPole-v1", 3, max_episode_steps=13), actor, 30, compact_obs=how == "compact")
    done, whole = batch["next", "done"], batch.clone()
    assert (done & ~batch["next", "terminated"]).any()
    following = torch.cat([batch["observation"][:, 1:], batch["observation"][:, -1:]], 1)
    whole["next", "observation"] = torch.where(
        done, batch["observation"], batch.get(("next", "observation"), following)
    )
    if how == "NaN":
        batch["next", "observation"].masked_fill_(done, math.nan)
    expected = TorchRLGAE(gamma=GAMMA, lmbda=LMBDA, value_network=critic)(whole)["advantage"]
    found = gae(critic)(batch.reshape(-1) if flat else batch)
    same(found["advantage"].view(3, 30, 1), expected, 1e-4)
    found["next", "state_value"] = found["next", "state_value"].masked_fill(found["next", "done"], math.nan)
    same(gae(None)(found)["advantage"].view(3, 30, 1), expected, 1e-4)


def test_a_compact_batch_is_refused_where_nothing_shows_its_order():
    batch = collect(gym("CartPole-v1", 4), pole_actor(), 30, compact_obs=True)
    for mixed in (shuffled(batch), unnamed(batch.transpose(0, 1)), batch.reshape(-1).exclude("collector")):
        with pytest.raises(ValueError, match=r"not in time order|end to end"):
            gae(value_of(4))(mixed)
    with pytest.raises(ValueError, match="without compact_obs"):
        gae(value_of(4), layout=o.Steps(reward="cost"))(batch.set("cost", torch.ones(4, 30, 1)))


def test_a_critic_that_attends_over_time_is_refused_and_one_with_dropout_is_not():
    seen, never = torch.tensor([[5.0], [0], [0], [0]]), torch.zeros(3, 1, dtype=torch.bool)
    after = {"observation": seen[1:], "reward": torch.zeros(3, 1), "done": never, "terminated": never}
    summing = Module(lambda x: x.cumsum(-2), ["observation"], ["state_value"])
    with pytest.raises(ValueError, match="depends on other steps"):
        gae(summing)(TensorDict(observation=seen[:3], next=after, batch_size=[3]))
    batch = roll(gym("CartPole-v1", 2, InitTracker()), None, 12)
    drop_ins()  # an older TorchRL has no such module
    attention = rl.TransformerModule(4, 8, num_heads=2, max_seq_len=50, in_key="observation", out_key="seen")
    with pytest.raises(ValueError, match="depends on other steps"):
        gae(TensorDictSequential(attention, value_of(8, "seen")))(batch)
    noisy = Module(
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)), ["observation"], ["state_value"]
    )
    assert gae(noisy)(batch)["advantage"].isfinite().all() and noisy.training


@pytest.mark.parametrize("state", ["dropped", "never written"])
def test_a_recurrent_critic_that_begins_in_mid_episode_needs_its_state(state):
    env, actor, critic = rollouts.recurrent()
    batch = collect(env, actor if state == "never written" else TensorDictSequential(actor, critic), 12)
    batch = batch.exclude("recall_state", ("next", "recall_state")) if state == "dropped" else batch
    assert gae(critic)(batch.clone())["advantage"].isfinite().all()
    with pytest.raises(ValueError, match=r'middle of an episode.*"recall_state"'):
        gae(critic)(batch[:, 3:])


@pytest.mark.parametrize("layout", [o.Steps, lambda **keys: o.Steps().with_keys(**keys)])
def test_a_named_reward_or_flag_is_read_under_next(layout):
    cost, lost = torch.tensor([0.0, 1, 2, 4]), torch.tensor([False, False, True, False])
    after = {"cost": cost[1:], "end-of-life": lost[1:], "state_value": torch.zeros(3)}
    batch = TensorDict(
        {"cost": cost[:3], "end-of-life": lost[:3], "state_value": torch.zeros(3), "next": after}, [3]
    )
    keys = layout(reward="cost", done="end-of-life", terminated="end-of-life")
    module = o.GAE(None, gamma=1.0, lmbda=1.0, layout=keys)
    close(module(batch.select(*module.in_keys))["advantage"], [3, 2, 4])


def test_a_named_reward_that_is_only_at_the_root_is_read_there():
    batch = gae(value_of(4))(made("one agent", 0)[0].clone())
    own = batch.clone().set("bonus", batch["next", "reward"])
    same(gae(None, layout=o.Steps(reward="bonus"))(own)["advantage"], batch["advantage"])


@pytest.mark.parametrize("steps", [129, 1100])
def test_v_trace_with_weights_above_one_does_not_overflow(steps):
    zeros, reward = torch.zeros(2, steps), torch.zeros(2, steps)
    reward[:, 0] = 1
    after = {"reward": reward, "state_value": zeros, "done": zeros > 0, "terminated": zeros > 0}
    batch = TensorDict(
        log_prob=zeros + 1, old_log_prob=zeros, state_value=zeros, next=after, batch_size=[2, steps]
    )
    close(o.VTrace(None, None, gamma=1.0, max_c=2.0)(batch)["advantage"], reward)


@pytest.mark.parametrize("copies", [0, 3])
@pytest.mark.parametrize(
    ("transforms", "width"),
    [
        (lambda: [VecNormV2(["observation"], decay=0.99), RewardSum()], 4),
        (
            lambda: [
                CatFrames(3, dim=-1, in_keys=["observation"]),
                ObservationNorm(1.0, 2.0, ["observation"]),
            ],
            12,
        ),
    ],
)
def test_normalised_and_stacked_observations_give_torchrls_advantages(copies, transforms, width):
    actor, critic = pole_actor(width=width), value_of(width)
    batch = collect(counted_pole(copies, *transforms()), actor, 40, skip=1)
    expected = TorchRLGAE(gamma=GAMMA, lmbda=LMBDA, value_network=critic)(batch.clone())["advantage"]
    same(gae(critic)(batch.clone())["advantage"], expected, 1e-4)
    same(gae(critic)(batch.exclude("collector").reshape(-1))["advantage"], expected.view(-1, 1), 1e-4)


def test_an_observation_that_was_changed_after_collection_says_nothing_about_the_order():
    batch, _, critic, _, _ = made("one agent", 0)
    noisy = batch.clone().set("observation", batch["observation"] + 0.01 * torch.randn(3, 20, 4))
    expected = TorchRLGAE(gamma=GAMMA, lmbda=LMBDA, value_network=critic)(noisy.clone())["advantage"]
    same(gae(critic)(noisy)["advantage"], expected, 1e-4)


@pytest.mark.parametrize("shape", [(3, -1), (-1,)])
def test_the_copies_with_which_a_rollout_pads_finished_episodes_need_a_mask(shape):
    env, critic = SerialEnv(3, lambda: GymEnv("CartPole-v1")), value_of(4)
    env.set_seed(0)
    batch = env.rollout(200, break_when_any_done=False, break_when_all_done=True)
    with pytest.raises(ValueError, match="break_when_all_done"):
        gae(critic)(batch.reshape(shape))
    done = batch["next", "done"][..., 0].long()
    batch["mask"] = done.cumsum(-1) - done == 0
    alone = [gae(critic)(row[row["mask"]][None])["advantage"][0] for row in batch.unbind(0)]
    same(gae(critic)(batch)["advantage"][batch["mask"]], torch.cat(alone), 1e-5)


def test_padding_under_a_mask_of_another_name_and_ragged_rows_are_refused():
    env, module = gym("Pendulum-v1", 0), gae(value_of(3))
    episodes = [roll(env, None, 3), roll(env, None, 8)]
    for padded in (pad_sequence(episodes, return_mask=True), pad_sequence(episodes, return_mask="mask")):
        with pytest.raises(ValueError, match="looks like the mask of a padded batch"):
            module(padded)
    with pytest.raises(ValueError, match="differ in length"):
        module(lazy_stack(episodes))


def test_a_few_steps_of_many_trajectories_are_no_rollout():
    batch = collect(gym("Pendulum-v1", 6), None, 5).reshape(-1)
    with pytest.raises(ValueError, match="not in time order"):
        gae(value_of(3))(batch[[3, 7, 1, 29, 12]])


def test_a_step_count_shows_that_a_compact_batch_was_shuffled():
    batch = collect(gym("Pendulum-v1", 2, StepCounter()), None, 12, compact_obs=True)
    assert gae(value_of(3))(batch.clone())["advantage"].isfinite().all()
    with pytest.raises(ValueError, match="not in time order"):
        gae(value_of(3))(batch[:, torch.randperm(12)])


def test_a_flat_batch_whose_state_never_changes_needs_ids():
    batch = roll(gym("Pendulum-v1", 2), None, 6)
    batch["observation"] = batch["next", "observation"] = torch.ones(2, 6, 3)
    assert gae(value_of(3))(batch.clone())["advantage"].isfinite().all()
    with pytest.raises(ValueError, match="states repeat"):
        gae(value_of(3))(unnamed(batch.reshape(-1)))
