import io

import pytest
import torch
from torchrl.envs import check_env_specs

from objectives_envs import Golf
from tests.envs.host_reads import NoHostReads


def golf(num_envs=8, seed=0, **options):
    env = Golf(num_envs, **options)
    env.set_seed(seed)
    return env


def mean_return(env, policy):
    steps = env.rollout(16, policy, break_when_any_done=False)["next"]
    first_end = steps["done"] & (steps["done"].cumsum(1) == 1)
    assert first_end.sum() == len(steps)
    return steps["episode_return"][first_end].mean().item()


def test_the_specs_describe_the_data():
    check_env_specs(golf(), break_when_any_done=False)


def test_the_scripted_policy_sinks_every_ball_that_no_gust_takes():
    env = golf(200)
    steps = env.rollout(16, env.scripted_policy)["next"]
    assert (steps["reward"][~steps["mask_sample"]] > 1).float().mean() > 0.995


@pytest.mark.parametrize("head", ["club", "aim", "power"])
def test_randomising_any_one_head_halves_the_scripted_gain(head):
    env = golf(500)

    def handicapped(tensordict):
        return env.scripted_policy(tensordict).set(
            ("action", head), env.full_action_spec["action", head].rand()
        )

    chance = mean_return(env, None)
    assert mean_return(env, handicapped) - chance < (mean_return(env, env.scripted_policy) - chance) / 2


def test_a_gust_flags_the_step_and_ignores_the_stroke():
    stormy = [golf(gust_probability=1.0) for _ in range(2)]
    scripted, random = stormy[0].rollout(1, stormy[0].scripted_policy), stormy[1].rollout(1)
    assert scripted["next", "mask_sample"].all()
    assert torch.equal(scripted["next", "reward"], random["next", "reward"])


def test_gusts_come_as_often_as_asked():
    env = golf(500)
    flags = env.rollout(16, break_when_any_done=False)["next", "mask_sample"]
    assert flags.float().mean().item() == pytest.approx(0.03, abs=0.01)


def test_leaving_the_course_terminates_and_the_last_stroke_truncates():
    env = golf(gust_probability=0.0)

    def away(tensordict):
        stroke = env.scripted_policy(tensordict)["action"]
        stroke.update({"aim": -stroke["aim"], "power": torch.ones_like(stroke["power"])})
        return tensordict

    lost, full = env.rollout(16, away)["next"], env.rollout(99, env.scripted_policy)["next"]
    assert lost["terminated"].any() and not lost["truncated"].any()
    assert full.shape[1] == 16 and full["truncated"][:, -1].all() and not full["terminated"].any()


def test_a_saved_state_continues_exactly():
    env, other, file = golf(), golf(seed=1), io.BytesIO()
    state = env.reset()
    for _ in range(5):
        _, state = env.step_and_maybe_reset(env.scripted_policy(state))
    torch.save(env.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    expected = env.rollout(
        20, env.scripted_policy, auto_reset=False, tensordict=state, break_when_any_done=False
    )
    assert (other.rollout(20, other.scripted_policy, break_when_any_done=False) == expected).all()


def test_a_step_stays_on_the_device_and_reads_nothing_back():
    env = golf()
    state = env.scripted_policy(env.reset())
    with (
        torch.device("meta"),
        NoHostReads(),
    ):  # a tensor made without naming its device would be a meta tensor
        step, following = env.step_and_maybe_reset(state)
    assert all(tensor.is_cpu for part in (step, following) for tensor in part.values(True, True))
