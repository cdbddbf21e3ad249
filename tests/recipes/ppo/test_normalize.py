import pytest
import torch
from tensordict import TensorDict

from objectives.recipes.ppo.normalize import Normalizer, NormalizeRollout, RewardScaler
from objectives_envs import make_env


def test_uneven_updates_give_the_moments_of_all_the_data():
    data, normalizer = (
        torch.randn(100, 3) * torch.tensor([0.1, 1, 30]) + torch.arange(100).unsqueeze(1),
        Normalizer(3),
    )
    for part in data.split([1, 70, 29]):
        normalizer.update(part)
    torch.testing.assert_close(normalizer(data), (data - data.mean(0)) / data.std(0, correction=0))


def test_a_constant_feature_gives_0_and_an_outlier_is_clipped():
    normalizer = Normalizer(1)
    normalizer.update(torch.full((5, 1), 3.0))
    assert normalizer(torch.tensor([[3.0], [4.0]])).flatten().tolist() == [0, 10]


def test_rewards_are_scaled_by_returns_that_span_rollouts_and_stop_at_done():
    scaler = RewardScaler(torch.Size([1, 1]), gamma=0.5)
    scaler(torch.tensor([[[4.0], [2.0]]]), torch.tensor([[[False], [False]]]))
    reward = torch.tensor([[[6.0], [1.0]]])
    scaled = scaler(reward, torch.tensor([[[True], [False]]]))
    torch.testing.assert_close(scaled, reward / torch.tensor([4.0, 4.0, 8.0, 1.0]).std(correction=0))


def test_a_rollout_is_normalised_as_the_policy_saw_it_and_then_learnt_from():
    normalizer, now, later = Normalizer(4), torch.randn(2, 3, 4) + 5, torch.randn(2, 3, 4)
    normalizer.update(torch.randn(9, 4))
    seen = [normalizer(now), normalizer(later)]
    rollout = TensorDict({"observation": now, ("next", "observation"): later}, [2, 3])
    rollout["next", "reward"] = torch.zeros(2, 3, 1)
    NormalizeRollout(make_env("CartPole-v1"), {"observations": (normalizer, ["observation"])}, None)(rollout)
    torch.testing.assert_close([rollout["observation"], rollout["next", "observation"]], seen)
    assert normalizer.count == 15 and normalizer.mean.min() > 1


def test_the_clip_does_not_hide_an_infinite_observation():
    observation = torch.tensor([[[torch.inf, 0.0, 0.0, 0.0]]])
    rollout = TensorDict({"observation": observation, ("next", "observation"): observation}, [1, 1])
    rollout["next", "reward"] = torch.zeros(1, 1, 1)
    NormalizeRollout(make_env("CartPole-v1"), {"observations": (Normalizer(4), ["observation"])}, None)(
        rollout
    )
    assert rollout["observation"].isnan().flatten().tolist() == [True, False, False, False]


@pytest.mark.parametrize("constant", [1000.1, -0.3, 123456.7, 1e-3])
def test_a_constant_that_does_not_sum_exactly_still_gives_0(constant):
    normalizer = Normalizer(2)
    for rows in (2048, 777, 3, 2048):
        data = torch.stack([torch.full((rows,), constant), torch.randn(rows)], -1)
        normalizer.update(data)
        assert not normalizer(data)[:, 0].any()


def test_the_rewards_of_absent_agents_are_no_part_of_the_scale():
    scaler, reward = RewardScaler(torch.Size([1, 2, 1]), gamma=1), torch.tensor([[1.0, 9], [2, 5]])
    alive = torch.tensor([[[True, False], [True, True]]])
    scaled = scaler(reward.view(1, 2, 2, 1), torch.zeros(1, 2, 1, dtype=torch.bool), alive=alive)
    torch.testing.assert_close(scaled.view(2, 2), reward / torch.tensor([1.0, 3, 5]).std(correction=0))
