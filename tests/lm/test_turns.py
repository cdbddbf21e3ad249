import numpy as np
import pytest
import torch
from tensordict import lazy_stack
from torch.testing import assert_close

from objectives import GroupAdvantage, pad
from objectives.lm import TokenScorer, Turn, from_turns
from tests.lm.models import tiny_model

CALL = Turn([3, 4], [5, 2], [-1.0, -2.0], reward=0.25)
CONTINUES = Turn([3, 4, 5, 2, 9], [6, 2], [-3.0, -4.0], reward=0.75)
REWRITTEN = Turn(np.array([3, 4, 2, 9]), torch.tensor([6, 2]), np.float32([-3, -4]), reward=0.75)
WRONG = Turn((3, 4), (7,), (-5.0,))


def test_a_turn_continues_its_row_only_if_its_prompt_holds_all_of_it():
    batch = from_turns([[CALL, CONTINUES], [CALL, REWRITTEN]])
    assert batch["tokens"].tolist() == [[3, 4, 5, 2, 9, 6, 2], [3, 4, 5, 2, 0, 0, 0], [3, 4, 2, 9, 6, 2, 0]]
    assert batch["attention_mask"].sum(1).tolist() == [7, 4, 6]
    old = [[0, 0, -1, -2, 0, -3, -4], [0, 0, -1, -2, 0, 0, 0], [0, 0, 0, 0, -3, -4, 0]]
    assert batch["old_log_prob"].tolist() == batch["generation_log_prob"].tolist() == old
    assert batch["token_mask"].equal(batch["old_log_prob"] != 0)
    assert batch["next", "reward"].nonzero().tolist() == [[0, 3], [0, 6], [1, 3], [2, 5]]
    assert batch["episode_id"].unique(return_inverse=True)[1].tolist() == [0, 1, 1]


def test_every_row_gets_its_episodes_advantage():
    advantage = GroupAdvantage()(from_turns([[CALL, REWRITTEN], [WRONG]]))["advantage"]
    assert advantage.flatten().tolist() == pytest.approx([0.707, 0.707, -0.707], abs=1e-3)


def answers(prompt, *rewards, **options):
    torch.manual_seed(0)  # as ranks often do
    return from_turns([[Turn(prompt, [5], reward=reward)] for reward in rewards], **options)


def advantages_joined(*batches):
    joined = pad(lazy_stack([row for batch in batches for row in batch]))
    return GroupAdvantage(scale=None)(joined)["advantage"].flatten().tolist()


@pytest.mark.parametrize("groups", [None, [0, 0], torch.tensor([0, 0])])
def test_ids_of_two_calls_do_not_collide(groups):
    assert (
        advantages_joined(answers([3], 1, 1, groups=groups), answers([4, 4], 0, 0, groups=groups)) == [0] * 4
    )


def test_a_prompt_or_a_text_names_the_same_group_in_every_call():
    assert advantages_joined(answers([3], 1), answers([3], 0)) == [0.5, -0.5]
    assert advantages_joined(answers([3], 1, groups=["a"]), answers([4], 0, groups=["a"])) == [0.5, -0.5]
    assert advantages_joined(answers([3], 1, 0, groups=[0, 1])) == [0, 0]


def test_the_kept_tokens_of_each_turn_reach_the_scorer():
    first = Turn([3, 4], [5, 2], sampling_ids=[[5], [2, 7, 8]])
    batch = from_turns([[first, Turn([3, 4, 5, 2, 9], [6])], [Turn([3], [4], sampling_ids=np.array([[4]]))]])
    assert batch["sampling_ids"][0, 2:].tolist() == [[5, -1, -1], [2, 7, 8], [-1] * 3, [-1] * 3]
    scorer = TokenScorer(tiny_model())
    found, whole = (scorer(each)["log_prob"][0] for each in (batch, batch.exclude("sampling_ids")))
    assert found[2] == 0 and found[3] > whole[3]
    assert_close(found[5], whole[5])


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "is empty"),
        ([CALL], r"episodes\[0\] must be a list of Turn"),
        ([[CALL], []], r"episodes\[1\] must be a list of Turn"),
        ([[CALL, Turn([3], [4])]], "Only some turns have log_probs"),
        ([[CALL, Turn([3], [4, 2], [-1.0])]], r"episodes\[0\]\[1\]: log_probs .* 2 tokens"),
        ([[Turn([3], [4], [float("nan")])]], "finite"),
        ([[Turn("Hi", [4])]], "prompt must be a list"),
        ([[Turn([3], [])]], "completion must be a list"),
        ([[Turn([3], [4.0])]], "token ids"),
        ([[Turn([3], [4, -100])]], "without padding"),
        ([[Turn([3], [4], reward=None)]], r"episodes\[0\]\[0\]: reward must hold only numbers"),
        ([[Turn([3], [4], reward=[1, 2])]], "reward must be one number"),
        ([[Turn([3], [4, 2], [None, -1.0])]], "log_probs must hold only numbers"),
        ([[Turn([3], [4], [0.9])]], "no log-prob is above 0"),
        ([[Turn([3], [4], sampling_ids=[[4], [4]])]], "sampling_ids"),
    ],
)
def test_bad_turns_are_refused_with_their_place(episodes, message):
    with pytest.raises(ValueError, match=message):
        from_turns(episodes)


def test_batches_with_different_numbers_of_kept_tokens_join_and_other_entries_must_agree():
    wide = from_turns([[Turn([3], [4], sampling_ids=[[4, 5, 6]])]])
    long = from_turns([[Turn([3], [5, 6], sampling_ids=[[5, 1], [6]])]])
    scorer, joined = TokenScorer(tiny_model()), pad(lazy_stack([*wide, *long]))
    assert joined["sampling_ids"][1, 1:].tolist() == [[5, 1, -1], [6, -1, -1]]
    assert_close(scorer(joined)["log_prob"][1], scorer(long)["log_prob"][0])
    for rows in ([*wide, *answers([3], 1)], [*answers([3], 1), *wide]):
        with pytest.raises(ValueError, match='rows 0 and 1 has "sampling_ids"'):
            pad(lazy_stack(rows))
