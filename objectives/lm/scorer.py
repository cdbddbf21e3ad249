"""A Hugging Face causal model as the actor of a loss."""

import math
from functools import partial

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from objectives._utils.numerics import widen
from objectives.batch.layout import Tokens
from objectives.functional.token_scores import TokenScores, check_temperature, score_tokens, spread
from objectives.lm._patches import without_dropout
from objectives.lm._readers import PAD, CachedReader, Head, PlainReader, packed_columns
from objectives.lm._shortcuts import find_shortcuts
from objectives.lm._text import read_mask, read_text


class TokenScorer(TensorDictModuleBase):
    """Writes the log-prob of each chosen token, and 0 at other positions.

    It reads `tokens`, `attention_mask` and `token_mask`, all `[B, T]`, with padding on any side. Dropout is
    off during the call, whatever the model's mode. Logits are computed at the chosen positions only, and
    rows that have the same prompt run it once. A `TokenSampler` draws from this same distribution.

    Args:
        model: Any Hugging Face causal language model, also one wrapped by PEFT.
        temperature: Divides the logits. It is a plain attribute, which may be changed.
        top_k: Keep only this many of the likeliest tokens.
        top_p: Keep only the likeliest tokens that together reach this probability.
        entropy: Whether to write `entropy` too.
        share_prompts: Whether to use the key-value cache, where the model allows. It changes only the cost.
        layout: The keys to read and write.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        entropy: bool = False,
        share_prompts: bool = True,
        layout: Tokens = Tokens(),
    ) -> None:
        super().__init__()
        check_temperature(temperature)
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be 1 or more, or None to keep every token, but is {top_k}.")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, or None, but is {top_p}.")
        self._shortcuts = find_shortcuts(model)
        self.model, self.layout, self.share_prompts = model, layout, share_prompts
        self.temperature, self.top_k, self.top_p, self._entropy = temperature, top_k, top_p, entropy
        self.in_keys = [layout.tokens, layout.attention_mask, layout.token_mask]
        self.out_keys = [layout.log_prob, layout.entropy] if entropy else [layout.log_prob]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        text = read_text(batch, self.layout.tokens, self.layout.attention_mask, self.model)
        chosen = read_mask(batch, self.layout.token_mask, self.layout.tokens)
        unpredictable = chosen & ((text == PAD) | ((text != PAD).cumsum(1) == 1))
        if unpredictable.any():
            row, column = unpredictable.nonzero()[0].tolist()
            raise ValueError(
                f'"{self.layout.token_mask}" is true at row {row}, position {column}, which is padding or '
                "the row's first token. Set it only on the tokens that the policy chose after its prompt."
            )
        with without_dropout(self.model):
            scores = spread(self._score(text, chosen), chosen)
        batch.set(self.layout.log_prob, scores.log_prob)
        if scores.entropy is not None:
            batch.set(self.layout.entropy, scores.entropy)
        return batch

    def _score(self, text: Tensor, chosen: Tensor) -> TokenScores:
        """The chosen tokens' scores, as a flat list."""
        tokens = text[chosen]
        head = self._shortcuts.plain_head(self.model)
        if head is not None and not self._truncates():
            # Scoring in the head's place, inside the model's call, finds a sharded head's weights gathered.
            scores = self._predict(text, chosen, partial(self._score_hidden, head, tokens))
            return TokenScores(*scores.unbind(1))
        log_probs = self._log_softmax(self._predict(text, chosen), keep=tokens)
        log_prob = log_probs.gather(1, tokens[:, None])[:, 0]
        if not self._entropy:
            return TokenScores(log_prob)
        return TokenScores(log_prob, -(log_probs.exp() * log_probs.masked_fill(log_probs.isinf(), 0)).sum(1))

    def _score_hidden(self, head: nn.Linear, tokens: Tensor, hidden: Tensor) -> Tensor:
        scores = score_tokens(
            hidden, head.weight, tokens, bias=head.bias, temperature=self.temperature, entropy=self._entropy
        )
        return torch.stack([scores.log_prob] + ([] if scores.entropy is None else [scores.entropy]), dim=1)

    def _predict(self, text: Tensor, chosen: Tensor, head: Head | None = None) -> Tensor:
        """The head's output for each chosen token, at the token before it. This is the only shift."""
        text, chosen = nn.functional.pad(text, (0, 1), value=PAD), nn.functional.pad(chosen, (0, 1))
        columns = packed_columns(text != PAD, "left")
        predicts = chosen.gather(1, columns).roll(-1, dims=1)
        needed = predicts.flip(1).cumsum(1).flip(1) > 0
        text = text.gather(1, columns).masked_fill(~needed, PAD)
        if not (self.share_prompts and self._shortcuts.can_share_prompts(self.model)):
            return PlainReader(self.model).read(text, predicts, head)

        in_prompt = predicts.cumsum(1) == 0
        prompts, answers = text.masked_fill(~in_prompt, PAD), text.masked_fill(in_prompt, PAD)
        prompts = prompts.gather(1, packed_columns(prompts != PAD, "right"))
        prompts, prompt_of_row = prompts.unique(dim=0, return_inverse=True)
        reader = CachedReader(self.model)
        reader.read(prompts, torch.zeros_like(prompts, dtype=torch.bool))
        reader.select(prompt_of_row)
        columns = packed_columns(answers != PAD, "left")
        return reader.read(answers.gather(1, columns), predicts.gather(1, columns), head)

    def _truncates(self) -> bool:
        return self.top_k is not None or (self.top_p is not None and self.top_p < 1)

    def _log_softmax(self, logits: Tensor, keep: Tensor | None = None) -> Tensor:
        """The policy's log-probs `[N, V]`. Tokens in `keep` are never cut, so their ratio stays finite."""
        check_temperature(self.temperature)
        logits = widen(logits) / self.temperature
        if self._truncates():
            cut = logits < _lowest_kept_logit(logits.detach(), self.top_k, self.top_p)
            if keep is not None:
                cut.scatter_(1, keep[:, None], False)
            logits = logits.masked_fill(cut, -math.inf)
        return logits.log_softmax(1)


def _lowest_kept_logit(logits: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    vocabulary = logits.shape[1]
    kept = logits.topk(min(top_k or vocabulary, vocabulary), dim=1).values
    if top_p is None or top_p == 1:
        return kept[:, -1:]
    still_short = kept.softmax(1).cumsum(1)[:, :-1] < top_p
    return kept.gather(1, still_short.sum(1, keepdim=True))
