"""A Hugging Face causal model as the policy of a collector."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from objectives.lm._patches import without_dropout
from objectives.lm._readers import PAD, CachedReader, PlainReader, last_column, packed_columns, transformer_of
from objectives.lm._text import read_text
from objectives.lm.scorer import TokenScorer


class _Draw(NamedTuple):
    """The next token of each row that is still writing."""

    rows: Tensor
    tokens: Tensor
    log_prob: Tensor


class TokenSampler(TensorDictModuleBase):
    """Answers prompts by sampling from the very distribution that `scorer` scores.

    It reads `prompt` and `prompt_mask`, `[B, P]`, and writes `tokens`, `attention_mask`, `token_mask` and
    `generation_log_prob`, `[B, P + max_new_tokens]`. An answer includes its end token. Equal prompts run
    once, and finished rows leave the batch. The sampling settings in the model's `generation_config` are
    not used: the scorer's are.

    Args:
        scorer: Gives the model, the temperature, any truncation, and the keys to write.
        max_new_tokens: The longest answer.
        end_tokens: The ids that end an answer. By default the model's end-of-sequence tokens.
        greedy: Take the likeliest token, for evaluation.
        generator: A source of randomness on the model's device, in place of torch's global one.
        prompt_key: Where the prompts' token ids are.
        prompt_mask_key: Where their mask is, false on padding.
    """

    def __init__(
        self,
        scorer: TokenScorer,
        *,
        max_new_tokens: int,
        end_tokens: int | Sequence[int] | None = None,
        greedy: bool = False,
        generator: torch.Generator | None = None,
        prompt_key: NestedKey = "prompt",
        prompt_mask_key: NestedKey = "prompt_mask",
    ) -> None:
        super().__init__()
        if not isinstance(scorer, TokenScorer):
            raise ValueError(f"scorer is a {type(scorer).__name__}. Pass TokenScorer(model).")
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be 1 or more, but is {max_new_tokens}.")
        if not scorer._shortcuts.caches:
            warnings.warn(
                f"{type(scorer.model).__name__} cannot continue a padded batch from its cache, "
                "so each new token runs the whole text again, which is slow.",
                stacklevel=2,
            )
        if end_tokens is None:
            end_tokens = transformer_of(scorer.model).generation_config.eos_token_id
        self.end_tokens = [end_tokens] if isinstance(end_tokens, int) else list(end_tokens or ())
        self.scorer, self.max_new_tokens = scorer, max_new_tokens
        self.greedy, self.generator = greedy, generator
        self.in_keys = [prompt_key, prompt_mask_key]
        layout = scorer.layout
        self.out_keys = [layout.tokens, layout.attention_mask, layout.token_mask, layout.generation_log_prob]

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        prompts = read_text(batch, self.in_keys[0], self.in_keys[1], self.scorer.model)
        empty = (prompts == PAD).all(1)
        if empty.any():
            raise ValueError(
                f'Row {int(empty.nonzero()[0])} has no prompt: "{self.in_keys[1]}" is all false.'
            )
        start = prompts.shape[1]
        text = torch.nn.functional.pad(prompts, (0, self.max_new_tokens), value=PAD)
        dtype = torch.promote_types(transformer_of(self.scorer.model).dtype, torch.float32)
        log_prob = torch.zeros_like(text, dtype=dtype)
        with without_dropout(self.scorer.model):
            for column, draw in zip(range(start, text.shape[1]), self._draws(prompts), strict=False):
                text[draw.rows, column], log_prob[draw.rows, column] = draw.tokens, draw.log_prob.to(dtype)
        real = text != PAD
        chosen = real & (torch.arange(text.shape[1], device=text.device) >= start)
        tokens = text.masked_fill(~real, self.end_tokens[0] if self.end_tokens else 0)
        return batch.update(dict(zip(self.out_keys, (tokens, real, chosen, log_prob), strict=True)))

    def _draws(self, prompts: Tensor) -> Iterator[_Draw]:
        cached = self.scorer.share_prompts and self.scorer._shortcuts.caches
        reader = CachedReader(self.scorer.model) if cached else PlainReader(self.scorer.model)
        end_tokens = prompts.new_tensor(self.end_tokens)
        rows = torch.arange(len(prompts), device=prompts.device)
        prompts = prompts.gather(1, packed_columns(prompts != PAD, "right"))
        prompts, prompt_of_row = prompts.unique(dim=0, return_inverse=True)
        logits = reader.read(prompts, last_column(prompts))[prompt_of_row]
        reader.select(prompt_of_row)
        while True:
            log_probs = self.scorer._policy().log_softmax(logits)
            tokens = self._choose(log_probs)
            yield _Draw(rows, tokens[:, 0], log_probs.gather(1, tokens)[:, 0])
            writing = (tokens != end_tokens).all(1).nonzero()[:, 0]
            if len(writing) == 0:
                return
            if len(writing) < len(rows):
                rows, tokens = rows[writing], tokens[writing]
                reader.select(writing)
            logits = reader.read(tokens, last_column(tokens))

    def _choose(self, log_probs: Tensor) -> Tensor:
        if log_probs[:, 0].isnan().any():
            raise FloatingPointError(
                "The model's logits are not finite: its weights are damaged, or overflow."
            )
        if self.greedy:
            return log_probs.argmax(1, keepdim=True)
        if log_probs.device.type != "cpu":
            return torch.multinomial(log_probs.exp(), 1, generator=self.generator)
        # On a CPU, multinomial's random number for each token of the vocabulary is a tenth of all sampling.
        cumulative = log_probs.exp().cumsum(1)
        share = 1 - torch.rand(len(log_probs), 1, generator=self.generator)
        return torch.searchsorted(cumulative, share * cumulative[:, -1:])
