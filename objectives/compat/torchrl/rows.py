"""Reads the rows of TorchRL's language-model batches, and pads them on the left as its wrappers do."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchrl.modules.llm import LLMWrapperBase

from objectives._utils.keys import Key, show
from objectives.batch.histories import assistant_turns, is_step

_ATTENTION = ("masks", "all_attention_mask")


class Rows:
    """A batch whose rows may differ in length, and whose tokens are under the key `tokens`."""

    def __init__(self, batch: TensorDictBase, tokens: Key, actor: Any) -> None:
        self.batch, self.tokens = batch, tokens
        # Any other wrapper tokenises and pads anew.
        self.wrapper: Any = (
            actor if isinstance(actor, LLMWrapperBase) and actor.input_mode == "tokens" else None
        )

    def get(self, key: Key) -> list[Tensor]:
        """Return each row of an entry, flat. The list is empty if the batch has no such tensor."""
        entry = self.batch.get(key, None, as_list=True)
        rows = list(entry) if isinstance(entry, Tensor | list) else []
        return [row.reshape(-1) for row in rows] if all(isinstance(row, Tensor) for row in rows) else []

    def lengths(self, key: Key) -> list[int]:
        return [len(row) for row in self.get(key)]

    def dense(self, key: Key, advice: str = "") -> Tensor:
        """Return an entry as `[B, T]`, or as `[B, 1]` if it has one number for each row."""
        if not (rows := self.get(key)):
            raise KeyError(f"{key!r} is not in the batch. {advice}")
        lengths, wanted = [len(row) for row in rows], self.lengths(self.tokens)
        if lengths == wanted or set(lengths) in ({1}, {max(wanted)}):
            return _padded(rows)
        if self.lengths(_ATTENTION) == wanted:  # the tokens may be padded, while this entry is not
            attended = _padded(self.get(_ATTENTION)).bool()
            if lengths == attended.sum(-1).tolist():
                return rows[0].new_zeros(attended.shape).masked_scatter(attended, torch.cat(rows))
        raise ValueError(
            f"The rows of {show(key)} have the lengths {lengths}, but those of {show(self.tokens)} have "
            f"{wanted}. Compute it on the same tokens, and with the same input_mode as the loss's wrapper."
        )

    def misplaced_responses(self) -> Tensor | None:
        """Return where the responses are, if the wrapper errs: it takes each prompt to be the longest."""
        prompts, tokens = self.lengths(("tokens", "prompt")), self.get(self.tokens)
        is_ragged = len(set(zip(prompts, map(len, tokens), strict=False))) > 1
        if self.wrapper is None or not (self.wrapper.pad_output and is_ragged):
            return None
        after = [torch.arange(len(x), device=x.device) >= n for x, n in zip(tokens, prompts, strict=True)]
        return _padded(after) & self.dense(_ATTENTION, "Keep the masks of the rollout.").bool()

    def turns(self, marked: Tensor, tokenizer: Any, all_turns: bool) -> Tensor:
        """Return the turns of scored histories, with the end tokens that the wrapper's mask may lack."""
        rows = zip(self.batch.unbind(0), self.get(self.tokens), marked, strict=True)
        goes_on = not all(done.any() for done in self.get(("next", "done")))
        if all_turns and goes_on and ((marked[:, 1:] & ~marked[:, :-1]).sum(1) > 1).any():
            raise ValueError(
                'masking_strategy="rlhf" trains all turns of a history, but this batch has a row for each '
                'turn, so the earlier ones would count again. Use "sft", or collect with '
                "yield_only_last_steps=True."
            )
        found = [
            assistant_turns(row, tokenizer, ids, mask[-len(ids) :], all_turns or not is_step(row))
            for row, ids, mask in rows
        ]
        return _padded(found)

    def check_fit(self) -> None:
        """Refuse the rows on which the wrapper would score the wrong tokens."""
        if self.wrapper is None or not (masks := self.get(_ATTENTION)):
            return
        if not self.wrapper.pad_output and not torch.cat(masks).all():
            raise ValueError(
                "The rows are padded, but the loss's wrapper has pad_output=False, so its log-probs would "
                "not line up with them. Build it with pad_output=True."
            )
        parts = [self.lengths(("tokens", part)) for part in ("prompt", "response", "full")]
        is_lost = any(prompt + response > full for prompt, response, full in zip(*parts, strict=False))
        end = self.wrapper.tokenizer.eos_token_id
        if self.wrapper.pad_output and parts[1] and end == self.wrapper.tokenizer.pad_token_id:
            # A generated answer that is shorter than its row has ended, so it must show its end token.
            pairs = zip(self.get(self.tokens), masks, strict=True)
            is_lost |= any(
                row[-1] == end and not mask[-1] and row[mask.bool()][-1] != end for row, mask in pairs
            )
        if is_lost:
            raise ValueError(
                "These rows have lost tokens. TorchRL deletes or hides each token that equals the pad token. "
                "Before collecting, set tokenizer.pad_token to a special token that is not otherwise used."
            )


def _padded(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_side="left")
