import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from torchrl.envs import check_env_specs

from objectives_envs import GymBatch, make_env
from tests.envs.tasks import Echo, Masked

PAIR = spaces.MultiDiscrete([2, 3])
PAIR_MASK = [[0, 1, 0], [1, 0, 1]]  # the first choice has no third option
MIXED = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1), spaces.Discrete(3)])
NAMED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Dict(c=spaces.Discrete(3)), d=spaces.Box(0, 1))


def with_mask(actions, mask):
    def make():
        env = Echo(actions=actions)
        env.action_masks = lambda: mask
        return gymnasium.wrappers.TimeLimit(env, 5)

    return GymBatch(make)


@pytest.mark.parametrize(
    ("actions", "mask", "expected"),
    [
        (spaces.Discrete(3), [True, False, True], {(): [1, 0, 1]}),
        (PAIR, np.int8([0, 1, 1, 0, 1]), {(): PAIR_MASK}),
        (PAIR, (np.int8([0, 1]), np.int8([1, 0, 1])), {(): PAIR_MASK}),
        (PAIR, np.float32([[0, 1, 1], [1, 0, 1]]), {(): PAIR_MASK}),
        (spaces.MultiBinary(2), [1, 0, 1, 1], {(): [[1, 0], [1, 1]]}),
        (MIXED, ([0, 1], None, [1, 1, 0]), {("0",): [0, 1], ("2",): [1, 1, 0]}),
        (MIXED, [0, 1, 1, 1, 0], {("0",): [0, 1], ("2",): [1, 1, 0]}),
        (NAMED, {"b": {"c": [0, 0, 1]}}, {("a",): [1, 1], ("b", "c"): [0, 0, 1]}),
    ],
)
def test_each_form_of_mask_reaches_its_head(actions, mask, expected):
    env = with_mask(actions, mask)
    state = env.reset()
    assert {path: state["action_mask", *path][0].tolist() for path in expected} == expected
    check_env_specs(env, break_when_any_done=False)


@pytest.mark.parametrize(
    ("actions", "mask", "message"),
    [
        (spaces.Discrete(3), [1, 1], "has 2 flags.* needs 3"),
        (spaces.Discrete(3), [0, -np.inf, 0], "1 for allowed and 0 for forbidden"),
        (spaces.Discrete(3), [0, 0, 0], "allows nothing"),
        (spaces.MultiBinary(2), [1, 0], "two for a binary one"),
        (NAMED, {"e": [1, 1]}, r"the parts \['e'\]"),
        (NAMED, {"a": [0, 0]}, "allows nothing for a"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(actions, mask, message):
    with pytest.raises(ValueError, match=message):
        with_mask(actions, mask).reset()


def test_a_mask_that_comes_only_after_the_reset_is_not_ignored():
    class Late(Masked):
        def reset(self, **options):
            return super().reset(**options)[0], {}

        def step(self, action):
            return super().step(self.mask.argmax() - 1)

    with pytest.raises(ValueError, match="had none after reset"):
        make_env(lambda: Late("info")).rollout(2)
