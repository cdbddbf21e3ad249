"""Reading one row of a batch from TorchRL's language-model stack."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.nn.functional import pad

from objectives._utils.keys import show
from objectives.batch.histories import assistant_turns, check_end_log_probs, entry_of, is_step, tokenized
from objectives.batch.layout import Tokens
from objectives.lm._rows import DONE, Row, plain

_ASSISTANT = ("masks", "all_assistant_mask")
_RETRIEVED = ("next", "ref_log_probs", "full")
_OLD = (("log_probs", "full"), ("next", "log_probs", "full"))
_REFERENCE = (_RETRIEVED, ("next", "ref_log_probs"), ("ref_log_probs", "full"))
_REWARD, _KL = ("next", "reward"), ("next", "kl_penalty")


class TorchRLRow:
    """One turn that a wrapper has generated, or a whole text that it has scored."""

    def __init__(self, entries: TensorDictBase, tokenizer: Any) -> None:
        self.entries, self.tokenizer = entries, tokenizer
        self.is_scored = (
            self.tensor(("tokens", "prompt")) is None or self.tensor(("tokens", "response")) is None
        )
        done = self.tensor(DONE)
        self.is_done = done is None or bool(done.any())

    def get(self, key: NestedKey) -> Any:
        return entry_of(self.entries, key)

    def tensor(self, *keys: NestedKey) -> Any:
        """Return the first of these entries that is a tensor, flat, or None."""
        return next(
            (each.detach().flatten() for each in map(self.get, keys) if isinstance(each, Tensor)), None
        )

    def is_first(self) -> bool | None:
        """Whether this is the first turn of its episode, or None if the row does not show it."""
        count, is_init = self.tensor("step_count"), self.tensor("is_init")
        if count is not None or is_init is not None:
            return bool(is_init if count is None else count == 0)
        roles = self.get(("history", "full", "role"))
        if roles is None or not isinstance(self.get("query"), str):  # a chat as the query may hold examples
            return None
        return list(roles).count("assistant") <= 1

    def next_prompt(self) -> list[Any]:
        return self._context(("next",), "prompt")

    def follows(self, earlier: "TorchRLRow") -> bool:
        if earlier.is_done or self.is_first() or plain(self.get("query")) != plain(earlier.get("query")):
            return False
        count, before = self.tensor("step_count"), earlier.tensor("step_count")
        if count is not None and before is not None and count != before + 1:
            return False
        expected = earlier.next_prompt()
        if count is None and earlier.get(("next", "history", "prompt")) is not None:
            roles = list(self.get(("history", "full", "role")) or ())
            if roles[len(expected) :].count("assistant") > 1:
                return False
        return self._context((), "full")[: len(expected)] == expected if expected else True

    def _context(self, under: tuple[str, ...], part: str) -> list[Any]:
        """Return the messages, the characters or the tokens, whichever the environment works with."""
        for kind, *name in (("history", "content"), ("text",), ("tokens",)):
            if self.get(("next", kind, "prompt")) is not None:
                found = plain(self.get((*under, kind, part, *name))) or ()
                return [each for each in found if each != self.tokenizer.pad_token_id]
        return []

    def per_token(self, layout: Tokens, all_turns: bool, anew: bool, generation_log_probs: bool) -> Row:
        """Return the row's entries that have a value for each token, without padding."""
        tokens, chosen, marked, length = self._text(all_turns, anew)
        real = tokens != self.tokenizer.pad_token_id
        tokens, chosen = tokens[real], chosen[real]

        def aligned(*keys: NestedKey) -> Any:
            found = (self.tensor(key) for key in keys)
            entry = next((each for each in found if each is not None and len(each) == length), None)
            return entry if entry is None else entry[: len(real)][real].to(tokens.device)

        row: Row = {layout.tokens: tokens, layout.token_mask: chosen}
        for name, keys in {layout.old_log_prob: _OLD, layout.ref_log_prob: _REFERENCE}.items():
            # Beside a history that was tokenized anew, the sampler's own log-probs belong to other tokens.
            keys = (
                keys if self.is_scored or marked is None else tuple(key for key in keys if key[0] == "next")
            )
            if self.tensor(*keys) is not None:
                row[name] = _log_probs(
                    keys, aligned(*keys), chosen, marked if marked is None else marked[real]
                )
        for name, key in {layout.reward: _REWARD, layout.advantage: "advantage"}.items():
            if (stored := self.tensor(key)) is not None and len(stored) > 1:
                row[name] = _required(
                    aligned(key), key, f"It needs one value, or one for each of {length} tokens."
                )
        if layout.reward in row:
            row[layout.reward] = _counted_once(row[layout.reward], aligned(_KL), chosen)
        if generation_log_probs:
            key = ("log_probs", "response")
            drawn = _required(self.tensor(key), key, "Generate with return_log_probs=True.")
            drawn = drawn[self.tensor(("tokens", "response")) != self.tokenizer.pad_token_id]
            _required(
                drawn if len(drawn) == chosen.sum() else None, key, "RetrieveKL tokenized the turn anew."
            )
            row[layout.generation_log_prob] = drawn.new_zeros(len(tokens)).masked_scatter(chosen, drawn)
        return row

    def _text(self, all_turns: bool, anew: bool) -> tuple[Tensor, Tensor, Any, int]:
        """Return the tokens, those that were chosen, TorchRL's mask of a history, and its entries' length."""
        if self.is_scored:
            advice = "Pass a batch that a TorchRL LLM wrapper has written to."
            tokens = _required(self.tensor(("tokens", "full")), ("tokens", "full"), advice)
            marked = _required(
                self.tensor(_ASSISTANT), _ASSISTANT, 'Generate, or score with input_mode="history".'
            )
            all_turns = all_turns or not is_step(self.entries)
            chosen = assistant_turns(self.entries, self.tokenizer, tokens, marked.bool(), all_turns)
            return tokens, chosen, marked.bool(), len(tokens)
        own = self._sampled()
        tokens = own[0]
        if not anew:
            return *own, None, len(tokens)
        history = self._history()
        padding = len(self.tensor(_RETRIEVED)) - len(history["input_ids"])  # on the left
        _required(tokens if padding >= 0 else None, _RETRIEVED, "Exclude it, and use Rescore.")
        ids = pad(history["input_ids"], (padding, 0), value=self.tokenizer.pad_token_id).to(tokens.device)
        marked = pad(history["assistant_masks"], (padding, 0)).bool().to(tokens.device)
        real = tokens != self.tokenizer.pad_token_id
        sampled, chosen = (pad(each[real], (padding, 0)) for each in own)
        if ids[padding : len(sampled)].equal(sampled[padding:]):
            return ids[: len(sampled)], chosen, marked[: len(sampled)], len(ids)
        return (
            ids,
            assistant_turns(self.entries, self.tokenizer, ids, marked, all_turns=False),
            marked,
            len(ids),
        )

    def _sampled(self) -> tuple[Tensor, Tensor]:
        prompt, response = self.tensor(("tokens", "prompt")), self.tensor(("tokens", "response"))
        tokens = torch.cat([prompt, response])
        return tokens, torch.arange(len(tokens), device=tokens.device) >= len(prompt)

    def _history(self) -> TensorDictBase:
        history = self.get(("history", "full"))
        return tokenized(
            history, self.tokenizer, add_generation_prompt=False, return_assistant_tokens_mask=True
        )


def is_tokenized_anew(rows: list[TorchRLRow]) -> bool:
    """Whether `RetrieveKL` has scored the turns' histories, as by default, and not their sampled tokens."""
    first = rows[0]
    if first.is_scored or first.tensor(_RETRIEVED) is None or first.get(("history", "full")) is None:
        return False
    for row in rows:
        tokens, retrieved = row._sampled()[0], row.tensor(_RETRIEVED)
        if len(tokens) != len(retrieved) or retrieved[tokens == row.tokenizer.pad_token_id].any():
            return True
    if all(len(row._history()["input_ids"]) == len(row.tensor(_RETRIEVED)) for row in rows):
        raise ValueError(
            f"{show(_RETRIEVED)} fits both the sampled tokens and the history's, which differ. Convert more "
            "rows at once, or exclude it and use Rescore."
        )
    return False


def _log_probs(keys: Any, entry: Tensor | None, chosen: Tensor, marked: Tensor | None) -> Tensor:
    advice = 'Exclude it, and compute the log-probs with Rescore(scorer, into="...").'
    entry = _required(entry, keys[-1], f"Its length differs from that of the tokens. {advice}")
    if marked is not None:
        check_end_log_probs(keys[-1], entry, chosen, marked, f" Or else: {advice}")
    return entry.masked_fill(~chosen, 0)  # vLLM has NaN on the prompt


def _counted_once(reward: Tensor, kl: Tensor | None, chosen: Tensor) -> Tensor:
    """TorchRL's KL transforms write score - coef · kl at every token. Keep the score at the last one only."""
    if kl is None and reward[0] == 0:  # no first token is chosen, so only a repeated score can lie there
        return reward
    score = reward[0]
    if kl is not None:
        low, high = kl.abs().argmin(), kl.abs().argmax()
        score = reward[low] + (kl[low] * (reward[low] - reward[high]) / (kl[high] - kl[low])).nan_to_num(
            0, 0, 0
        )
    is_last = chosen & (chosen.cumsum(0) == chosen.sum())
    return torch.where(is_last, reward, torch.where(chosen, reward - score, 0))


def _required(entry: Tensor | None, key: NestedKey, advice: str) -> Tensor:
    if entry is None:
        raise KeyError(f"The batch has no {key!r} that fits its tokens. {advice}")
    return entry
