"""Converting TorchRL's LLM batches, with their tensorclasses and ragged rows, to the `Tokens` layout."""

import math
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from objectives._utils.keys import path, show
from objectives.batch.layout import Tokens
from objectives.lm._rows import DONE, episode_ids, group_ids, padded
from objectives.lm._torchrl_rows import TorchRLRow, is_tokenized_anew

_MASK = ("collector", "mask")


def from_torchrl(
    batch: TensorDictBase,
    tokenizer: Any,
    *,
    group_by: NestedKey = "query",
    generation_log_probs: bool = False,
    whole_episodes: bool = False,
    layout: Tokens = Tokens(),
) -> TensorDict:
    """Convert a batch from an `LLMCollector`, a wrapper or a replay buffer to the `Tokens` layout.

    Each turn becomes a row, and its response becomes the chosen tokens. The turns of an episode get the same
    `episode_id`. An episode that either end of the batch cuts off is masked, by `("collector", "mask")`,
    unless the batch already has its advantages.

    `("log_probs", "full")` becomes `old_log_prob`. The reference log-probs of `KLRewardTransform` and
    `RetrieveKL` become `ref_log_prob`, and the reward that they repeat for each token is counted once. Every
    entry that is one number per row, such as `mask_sample`, is carried over.

    Args:
        batch: A batch in TorchRL's layout, padded or ragged. If it has several dimensions, time is the last.
        tokenizer: The tokenizer that the wrapper used. Its pad token must differ from its end token.
        group_by: The key of an entry, text or tensor. Episodes with the same value there form a group, also
            across calls and ranks.
        generation_log_probs: Whether to keep the response's log-probs as `generation_log_prob`. Those that
            `TransformersWrapper` generates are wrong for the first token, and at any temperature but 1.
        whole_episodes: Whether each row is a scored history that stands for its whole episode, as under
            `yield_only_last_steps`. Then all its assistant turns are chosen, and not only the last.
        layout: The keys to write.

    Returns:
        A batch of size `[rows]`, in the order of `batch.reshape(-1)`, for the layout `Tokens`.

    Examples:
        >>> from types import SimpleNamespace
        >>> tokenizer = SimpleNamespace(pad_token_id=0, eos_token_id=2)  # all that is read of one here
        >>> batch = TensorDict(tokens={"prompt": [[5, 6]], "response": [[7, 2]]}, task=[3], batch_size=[1])
        >>> from_torchrl(batch, tokenizer, group_by="task")["token_mask"]
        tensor([[False, False,  True,  True]])
    """
    pad = tokenizer.pad_token_id
    if pad is None or pad == tokenizer.eos_token_id:
        raise ValueError(
            f"The pad token is {tokenizer.pad_token!r}, and the end token {tokenizer.eos_token!r}. "
            "TorchRL hides or deletes each token that equals the pad token, so answers lose their ends. "
            "Before collecting, set tokenizer.pad_token to a special token that is not otherwise used."
        )
    rows = [TorchRLRow(row, tokenizer) for row in batch.reshape(-1).unbind(0)]
    if not rows:
        raise ValueError("The batch is empty.")
    if whole_episodes and not all(row.is_scored and row.is_done for row in rows):
        raise ValueError(
            "whole_episodes=True needs the last step of each episode and no other, as a history that a "
            "wrapper with generate=False has scored."
        )
    anew = is_tokenized_anew(rows)
    entries = [row.per_token(layout, whole_episodes, anew, generation_log_probs) for row in rows]
    result = padded(entries, layout)
    if rows[0].get(group_by) is None:
        raise KeyError(
            f"The batch has no {group_by!r}. Name the entry that a group's rows share with group_by=."
        )
    for key in rows[0].entries.keys(include_nested=True, leaves_only=True):
        if key not in result.keys(True) and {"tokens", "masks", "log_probs", "history"}.isdisjoint(path(key)):
            values = [row.get(key) for row in rows]
            if all(isinstance(value, Tensor) and value.numel() == 1 for value in values):
                result.set(key, torch.stack([value.reshape(1) for value in values]))

    firsts, whole = list(range(len(rows))), torch.ones(len(rows), 1, dtype=torch.bool, device=result.device)
    if DONE in result.keys(True) and not whole_episodes:
        judged = layout.advantage in result.keys(True)
        firsts, is_whole = _episodes(rows, batch.shape[-1] if batch.ndim > 1 else len(rows), judged)
        whole[:, 0] = torch.tensor(is_whole)
        result.set(DONE, result[DONE] & whole)  # so that an advantage module refuses it, if it is not masked
        whole |= judged
    result.set(_MASK, whole & result.get(_MASK, whole))
    result.set(layout.group_id, group_ids(rows[first].get(group_by) for first in firsts))
    return result if layout.episode_id is None else result.set(layout.episode_id, episode_ids(firsts))


def _episodes(rows: list[TorchRLRow], steps: int, judged: bool) -> tuple[list[int], list[bool]]:
    """Return, for each row, the first row of its episode, and whether the batch holds all of that episode."""
    firsts: list[int] = []
    for index, row in enumerate(rows):
        firsts.append(firsts[-1] if index % steps and row.follows(rows[index - 1]) else index)
    lasts = {first: index for index, first in enumerate(firsts)}
    begins = {first: rows[first].is_first() for first in lasts}
    cuts = [first for first in lasts if begins[first] is False]
    cuts += [last + 1 for last in lasts.values() if not rows[last].is_done]
    whole = [begins[first] is not False and rows[lasts[first]].is_done for first in firsts]
    if judged:
        return firsts, whole
    if None in begins.values() and any(not row.is_done and row.next_prompt() for row in rows):
        raise ValueError(
            "Nothing in this batch shows where its episodes begin. Append a StepCounter to the environment."
        )
    # A collector cuts only at the ends of each environment's steps, which are equally many and at least two.
    if not any(whole) or (cuts and math.gcd(steps, *cuts) == 1):
        broken = whole.index(False)
        first, last = rows[broken], rows[lasts[broken]]
        others = (row for row, its_first in zip(rows, firsts, strict=True) if its_first != broken)
        if any(row.follows(last) or first.follows(row) for row in others):
            raise ValueError(
                f"The turns of the episode of row {broken} are not in consecutive rows. Keep the collector's "
                "order: join batches along their last dimension, which is time, and shuffle after converting."
            )
        raise ValueError(
            f"The batch holds only a part of the episode of row {broken}, by {show(DONE)}, step_count and "
            "the prompts, so it cannot be judged. Collect with yield_completed_trajectories=True, and "
            "convert before you sample. Under yield_only_last_steps, score the histories and pass "
            "whole_episodes=True. An environment whose episodes have one turn must say so, as with "
            "StepCounter(1)."
        )
    return firsts, whole
