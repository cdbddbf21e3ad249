import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import check_env_specs

from objectives_envs import GymBatch, make_env
from tests.envs.tasks import Echo

ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(np.float32([[0, -2], [1, 5]]), np.float32([[1, 2], [3, 6]])),
    "scalar box": spaces.Box(-1.0, 1.0, ()),
    "half-open box": spaces.Box(0.0, np.inf, (2,), dtype=np.float64),
    "integer box": spaces.Box(-2, 3, (2,), dtype=np.int8),
    "multi-discrete": spaces.MultiDiscrete([[2, 5], [3, 3]], start=[[0, 1], [-1, 0]]),
    "one multi-discrete": spaces.MultiDiscrete([4]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(-1.0, 1.0, (3,))]),
    "nested dict": spaces.Dict(keys=spaces.MultiBinary(2), arm=spaces.Tuple([spaces.MultiDiscrete([2, 4])])),
}


class Counter(gymnasium.Env):
    """Counts its steps, pays 1 for each, and refuses an action outside its space."""

    observation_space = spaces.Dict(count=spaces.Box(0, 99, (1,)), parity=spaces.Discrete(2))

    def __init__(self, action_space=ACTION_SPACES["discrete"], length=3, ending="truncated"):
        self.action_space, self.length, self.ending = action_space, length, ending

    def observe(self):
        return {"count": np.float32([self.count]), "parity": self.count % 2}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        over = self.count == self.length
        return (
            self.observe(),
            1.0,
            over and self.ending == "terminated",
            over and self.ending == "truncated",
            {},
        )


@pytest.mark.parametrize("space", ACTION_SPACES.values(), ids=ACTION_SPACES)
def test_every_action_of_the_spec_is_an_action_of_the_space(space):
    env = GymBatch(lambda: Counter(space), 3)
    check_env_specs(env, break_when_any_done=False)
    env.rollout(20, break_when_any_done=False)


def test_continuous_actions_are_clipped_and_stored_as_they_were():
    env = GymBatch(lambda: Counter(ACTION_SPACES["box"]), 2)
    step = env.step(env.reset().set("action", torch.full((2, 4), 50.0)))
    assert step["action"].eq(50).all()


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_last_step_shows_the_final_observation_and_no_fake_step_follows(ending):
    lengths = iter([2, 3])
    env = GymBatch(lambda: Counter(length=next(lengths), ending=ending), 2)
    steps = env.rollout(5, break_when_any_done=False)
    assert steps["observation"][..., 0].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    for key in ("observation", "episode_return"):
        assert steps["next", key][..., 0].tolist() == [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]]
    assert steps["next", ending][..., 0].tolist() == [[0, 1, 0, 1, 0], [0, 0, 1, 0, 0]]
    assert torch.equal(steps["next", "terminated"] ^ steps["next", "truncated"], steps["next", "done"])


def test_an_unsupported_action_space_is_named():
    with pytest.raises(ValueError, match="action space Text"):
        GymBatch(lambda: Counter(spaces.Text(4)))


def test_a_saved_state_draws_the_episodes_that_would_have_come_next():
    env, other = (make_env("CartPole-v1", num_envs=3, seed=seed) for seed in (0, 1))
    first = env.reset()["observation"]
    other.load_state_dict(env.state_dict())
    second = env.reset()["observation"]
    assert torch.equal(other.reset()["observation"], second) and not torch.equal(first, second)


def test_observations_keep_their_structure_and_images_their_bytes():
    image = spaces.Box(0, 255, (4, 5, 3), np.uint8)
    parts = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2, 2), np.float64)])
    copy = Echo(spaces.Dict(image=image, more=parts))
    env = GymBatch(lambda: copy, flatten=False)
    check_env_specs(env, break_when_any_done=False)
    found, shown = env.reset()["observation"][0], copy.shown[-1]
    assert found["image"].dtype == torch.uint8 and np.array_equal(found["image"], shown["image"])
    assert found["more", "0"].argmax() + 1 == shown["more"][0]
    assert np.array_equal(found["more", "1"], np.float32(shown["more"][1]))


def test_an_image_in_another_shape_than_its_space_is_refused():
    copy = Echo(spaces.Box(0, 255, (4, 4, 3), np.uint8))
    env, copy.observe = GymBatch(lambda: copy, flatten=False), lambda: np.zeros((3, 4, 4))
    with pytest.raises(ValueError, match=r"shape \(3, 4, 4\), not \(4, 4, 3\)"):
        env.reset()


def showing(space, observation, *, flatten):
    copy = Echo(space)
    copy.observe = lambda: observation
    return GymBatch(lambda: copy, flatten=flatten)


BYTES = spaces.Box(0, 255, (3, 3), np.uint8)


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize(
    ("space", "observation"),
    [
        *((BYTES, np.full((3, 3), value)) for value in (0.9, 300, -1, np.nan)),
        *((spaces.Box(-1, 1, (3,)), value) for value in (0.5, [0.5], None, {"x": 1})),
        *((spaces.Discrete(3, start=1), value) for value in (0, 4, 1.5, None, [1, 2])),
        (spaces.Box(0, 9, (2,), np.int64), [0.5, 1]),
        (spaces.MultiDiscrete([3, 3]), [3, 0]),
        (spaces.MultiBinary(2), [2, 0]),
        (spaces.MultiBinary([2, 2]), np.int8([[0, -1], [0, 0]])),
    ],
)
def test_an_observation_that_does_not_fit_is_refused_by_name(space, observation, flatten):
    with pytest.raises(ValueError, match=r'"observation\.part" '):
        showing(spaces.Dict(part=space), {"part": observation}, flatten=flatten).reset()


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (spaces.Box(-1, 1, (2,)), [[5, -7]], [5, -7]),
        (spaces.Box(-1, 1, (1,)), 0.5, [0.5]),
        (BYTES, np.full((3, 3), 255.0), [255] * 9),
        (spaces.Discrete(2), True, [0, 1]),
        (spaces.MultiDiscrete([2, 3], start=[1, -1]), (2, -1), [0, 1, 1, 0, 0]),
    ],
)
def test_an_observation_that_keeps_its_values_is_taken(space, observation, expected):
    assert showing(space, observation, flatten=True).reset()["observation"][0].tolist() == expected


def test_only_the_observation_of_a_termination_need_not_fit():
    copy = Echo(spaces.Discrete(3))
    env, copy.step = GymBatch(lambda: copy), lambda _: (-1, 1.0, True, False, {})
    assert env.rollout(1)["next", "reward"].item() == 1
    copy.step = lambda _: (-1, 1.0, False, True, {})
    with pytest.raises(ValueError, match="holds -1"):
        env.rollout(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda *_: (np.zeros(3), 0.0, False, {})}, "step must return .* returns 4 values"),
        ({"reset": lambda *_, **__: np.zeros(3)}, "reset must return .* one ndarray"),
        ({"step": lambda *_: (np.zeros(3), np.ones(2), False, False, {})}, "reward must be one number"),
    ],
)
def test_a_result_of_another_form_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        GymBatch(type("Odd", (Echo,), changes)).rollout(1)


def test_action_masks_may_be_an_attribute_that_each_step_replaces():
    class Alternating(Counter):
        def observe(self):
            self.action_masks = np.arange(3) == self.count
            return super().observe()

    steps = GymBatch(lambda: gymnasium.Wrapper(Alternating()), 2).rollout(3)
    assert (steps["action_mask"] == torch.eye(3, dtype=torch.bool)).all()
