"""From the requests to any sampler to the rows of `Tokens`, token for token."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from objectives._utils.numerics import widen
from objectives.batch.layout import Tokens
from objectives.lm._readers import PAD
from objectives.lm._rows import DONE, Row, episode_ids, group_ids, padded, plain
from objectives.lm._text import SAMPLING_IDS


@dataclass
class Turn:
    """One request to a sampler, and its answer. Each sequence may be a list, an array or a tensor.

    Attributes:
        prompt: The ids of all tokens that the model was given.
        completion: The ids of the tokens that it drew, with the end token if it drew one.
        log_probs: The sampler's log-prob of each token of the completion.
        reward: What this turn earned.
        sampling_ids: For each token of the completion, the ids that the sampler's top-k or top-p kept.

    Examples:
        >>> Turn([5, 6], [7, 2], reward=1.0).completion
        [7, 2]
    """

    prompt: Sequence[int]
    completion: Sequence[int]
    log_probs: Sequence[float] | None = None
    reward: float = 0.0
    sampling_ids: Sequence[Sequence[int]] | None = None


def from_turns(
    episodes: Sequence[Sequence[Turn]], *, groups: Sequence[Any] | None = None, layout: Tokens = Tokens()
) -> TensorDict:
    """Make a batch of episodes, each a list of turns, without tokenizing anything again.

    A turn whose prompt begins with all of the last turn's tokens continues its row. Any other turn begins a
    new row with the same `episode_id`. A turn's reward is stored at its last token. Its `log_probs` become
    `old_log_prob` and `generation_log_prob`.

    Args:
        episodes: Whole episodes, each with its turns in order.
        groups: A label for each episode. By default, episodes with the same first prompt form a group. A text
            names the same group in every call. A number does so only together with its group's prompts, so
            you may count from 0 in each call.
        layout: The keys to write.

    Returns:
        A batch for the layout `Tokens`, padded on the right.

    Examples:
        >>> batch = from_turns([[Turn([5], [6, 2]), Turn([5, 6, 2, 9], [7], reward=1.0)]])
        >>> batch["token_mask"].int(), batch["next", "reward"]
        (tensor([[0, 1, 1, 0, 1]], dtype=torch.int32), tensor([[0., 0., 0., 0., 1.]]))
    """
    _check(episodes, groups)
    kept = (ids for turns in episodes for turn in turns for ids in plain(turn.sampling_ids) or ())
    most_kept = max(map(len, kept), default=0)
    runs: list[list[Row]] = []
    owners = []
    for index, turns in enumerate(episodes):
        before: list[int] = []
        for number, turn in enumerate(turns):
            try:
                prompt, completion = _ids("prompt", turn.prompt), _ids("completion", turn.completion)
                if not before or prompt[: len(before)] != before:
                    runs.append([])
                    owners.append(index)
                    before = []
                runs[-1].append(_entries(turn, prompt[len(before) :], completion, most_kept, layout))
            except (ValueError, TypeError, RuntimeError) as error:
                raise ValueError(f"episodes[{index}][{number}]: {error}") from error
            before = prompt + completion
    batch = padded([{key: torch.cat([part[key] for part in run]) for key in run[0]} for run in runs], layout)
    if most_kept:
        batch[SAMPLING_IDS][~batch[layout.token_mask]] = PAD
    batch.set(layout.group_id, group_ids(_labels(episodes, groups))[owners])
    if layout.episode_id is not None:
        batch.set(layout.episode_id, episode_ids(owners))
    return batch.set(DONE, torch.tensor([*owners, -1]).diff()[:, None] != 0)


def _check(episodes: Sequence[Sequence[Turn]], groups: Sequence[Any] | None) -> None:
    if not len(episodes):
        raise ValueError("episodes is empty.")
    for index, turns in enumerate(episodes):
        if not isinstance(turns, Sequence) or not turns or not all(isinstance(turn, Turn) for turn in turns):
            raise ValueError(
                f"episodes[{index}] must be a list of Turn objects, but is {turns!r:.80}. "
                "Put a single turn in a list too."
            )
    if groups is not None and len(groups) != len(episodes):
        raise ValueError(f"groups has {len(groups)} labels for {len(episodes)} episodes.")
    if len({turn.log_probs is None for turns in episodes for turn in turns}) > 1:
        raise ValueError("Only some turns have log_probs. Give them to all, or to none and run Rescore.")


def _ids(name: str, ids: Any) -> list[int]:
    ids = plain(ids)
    if not isinstance(ids, list | tuple) or not ids:
        raise ValueError(f"{name} must be a list of one token id or more, but is {ids!r:.60}.")
    return list(ids)


def _entries(turn: Turn, given: list[int], completion: list[int], most_kept: int, layout: Tokens) -> Row:
    """Return what a turn adds to its row: the `given` tokens that are new, and then its own."""
    tokens, reward = torch.tensor([*given, *completion]), _numbers("reward", turn.reward)
    if tokens.ndim != 1 or tokens.dtype != torch.long or (tokens < 0).any():
        raise ValueError("prompt and completion must be flat lists of token ids, without padding.")
    if reward.numel() != 1:
        raise ValueError(f"reward must be one number, but is {turn.reward!r:.60}.")
    own: Row = {layout.token_mask: torch.ones(len(completion), dtype=torch.bool)}
    own[layout.reward] = pad(reward.reshape(1), (len(completion) - 1, 0))
    if turn.log_probs is not None:
        log_probs = _per_token("log_probs", _numbers("log_probs", turn.log_probs), completion)
        if log_probs.max() > 1e-3:  # a sampler's rounding may pass 0 by a little
            raise ValueError(
                f"log_probs holds {log_probs.max():.3g}, but no log-prob is above 0. Pass neither logits nor "
                "probabilities."
            )
        own[layout.old_log_prob] = own[layout.generation_log_prob] = log_probs
    entries = {key: pad(entry.detach().cpu(), (len(given), 0)) for key, entry in own.items()}
    if most_kept:
        kept = [[]] * len(completion) if turn.sampling_ids is None else plain(turn.sampling_ids)
        ids = torch.tensor([[*each, *[PAD] * (most_kept - len(each))] for each in kept])
        _per_token("sampling_ids", ids[:, 0], completion)
        entries[SAMPLING_IDS] = pad(ids, (0, 0, len(given), 0))
    return {layout.tokens: tokens, **entries}


def _numbers(name: str, values: Any) -> Tensor:
    try:
        return widen(torch.as_tensor(values) * 1.0)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must hold only numbers, but is {values!r:.60}.") from None


def _per_token(name: str, values: Tensor, completion: list[int]) -> Tensor:
    if values.shape != (len(completion),) or not values.isfinite().all():
        raise ValueError(
            f"{name} must hold a finite value for each of the completion's {len(completion)} tokens, its end "
            f"token included, but has shape {list(values.shape)} and {int(values.isfinite().sum())} of them."
        )
    return values


def _labels(episodes: Sequence[Sequence[Turn]], groups: Sequence[Any] | None) -> list[Any]:
    prompts = [[int(token) for token in plain(turns[0].prompt)] for turns in episodes]
    if groups is None:
        return prompts
    labels, members = [plain(label) for label in groups], defaultdict(set)
    for label, prompt_id in zip(labels, group_ids(prompts).tolist(), strict=True):
        members[repr(label)].add(prompt_id)
    return [(label, sorted(members[repr(label)])) if isinstance(label, int) else label for label in labels]
