"""A Hugging Face causal model as the policy of a collector."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from objectives.lm._inputs import input_names
from objectives.lm._lengths import LengthLimits, length_limits
from objectives.lm._lockstep import in_lockstep
from objectives.lm._patches import calling_model
from objectives.lm._readers import PAD, CachedReader, PlainReader, last_column, packed_columns, transformer_of
from objectives.lm._text import read_text
from objectives.lm.scorer import TokenScorer


class _Draw(NamedTuple):
    """The next token of each row that is still writing."""

    rows: Tensor
    tokens: Tensor
    log_prob: Tensor


class TokenSampler(TensorDictModuleBase):
    """Answers prompts by sampling from the same distribution that `scorer` scores.

    It reads `prompt` and `prompt_mask`, `[B, P]`. It writes `tokens`, `attention_mask`, `token_mask` and
    `generation_log_prob`, which are `[B, P + max_new_tokens]`. An answer includes its end token, and `ended`,
    `[B, 1]`, says whether it has one.

    The temperature, `top_k` and `top_p` are the scorer's, and those in the model's `generation_config` are
    ignored. Under FSDP2, all ranks that share the weights must call the sampler together.

    Args:
        scorer: The model, its sampling settings, and the keys to write.
        max_new_tokens: The most tokens in an answer.
        end_tokens: The ids that end an answer. By default, those in the model's `generation_config`. That
            may lack the chat template's end-of-turn token, which the `end_tokens` of a `TextEnv` include.
        greedy: Whether to take the likeliest token, as for an evaluation.
        generator: A source of randomness on the model's device, in place of torch's global one.
        prompt_key: The key of the prompts' token ids.
        prompt_mask_key: The key of their mask, which is false on padding.

    Examples:
        >>> from tensordict import TensorDict
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> scorer = TokenScorer(GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1)))
        >>> batch = TensorDict(prompt=[[5, 6]], prompt_mask=[[True, True]], batch_size=[1])
        >>> TokenSampler(scorer, max_new_tokens=2, end_tokens=[])(batch)["token_mask"]
        tensor([[False, False,  True,  True]])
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
        self.out_keys = [key for key in self._keys() if key is not None]

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        prompts = self._prompts(batch)
        start = prompts.shape[1]
        text = torch.nn.functional.pad(prompts, (0, self.max_new_tokens), value=PAD)
        dtype = torch.promote_types(transformer_of(self.scorer.model).dtype, torch.float32)
        log_prob = torch.zeros_like(text, dtype=dtype)
        limits = length_limits(self.scorer.model)
        with calling_model(self.scorer.model), in_lockstep(self.scorer.model):
            for rows in self._groups(prompts, limits):
                draws = self._draws(prompts[rows], rows, limits)
                for column, draw in zip(range(start, text.shape[1]), draws, strict=False):
                    text[draw.rows, column], log_prob[draw.rows, column] = (
                        draw.tokens,
                        draw.log_prob.to(dtype),
                    )
        real = text != PAD
        chosen = real & (torch.arange(text.shape[1], device=text.device) >= start)
        ended = torch.isin(text[:, start:], text.new_tensor(self.end_tokens)).any(1, keepdim=True)
        entries = [
            text.masked_fill(~real, self.end_tokens[0] if self.end_tokens else 0),
            real,
            chosen,
            log_prob,
        ]
        if self.scorer.layout.attention_mask is None:  # Only padding on the right does without a mask.
            columns = (~real).argsort(dim=1, stable=True)
            entries = [entry.gather(1, columns) for entry in entries]
        named = zip(self._keys(), [*entries, ended], strict=True)
        return batch.update({key: entry for key, entry in named if key is not None})

    def _keys(self) -> list[NestedKey | None]:
        layout = self.scorer.layout
        return [layout.tokens, layout.attention_mask, layout.token_mask, layout.generation_log_prob, "ended"]

    def _prompts(self, batch: TensorDictBase) -> Tensor:
        prompts = read_text(batch, self.in_keys[0], self.in_keys[1], self.scorer.model)
        empty = (prompts == PAD).all(1)
        if empty.any():
            raise ValueError(
                f'Row {int(empty.nonzero()[0])} has no prompt: "{self.in_keys[1]}" is all false.'
            )
        for name in input_names(self.scorer.model):
            if name in batch:
                raise ValueError(
                    f'The model takes "{name}", which the batch has, but TokenSampler reads only text. '
                    "Sample with model.generate, and score the result with TokenScorer."
                )
        return prompts

    def _groups(self, prompts: Tensor, limits: LengthLimits) -> list[Tensor]:
        """Return the rows that run together: all of them, or those of one length if a row may grow long."""
        sizes = (prompts != PAD).sum(1)
        longest = int(sizes.max()) + self.max_new_tokens - 1 if len(sizes) else 0
        limits.check(longest)
        if longest and limits.is_short(longest):
            return [torch.arange(len(prompts), device=prompts.device)]
        return [(sizes == size).nonzero()[:, 0] for size in sizes.unique()]

    def _draws(self, text: Tensor, rows: Tensor, limits: LengthLimits) -> Iterator[_Draw]:
        limits.reset_rope(self.scorer.model)
        end_tokens = text.new_tensor(self.end_tokens)
        text = text.gather(1, packed_columns(text != PAD, "right"))
        reader, logits = self._begin(text)
        while True:
            log_probs = self.scorer._settings().log_softmax(logits)
            tokens = self._choose(log_probs)
            yield _Draw(rows, tokens[:, 0], log_probs.gather(1, tokens)[:, 0])
            text = torch.cat([text, tokens], 1)
            writing = (tokens != end_tokens).all(1).nonzero()[:, 0]
            if len(writing) == 0:
                return
            if len(writing) < len(rows):
                rows, text = rows[writing], text[writing]
                reader.select(writing)
            if limits.rope_regimes(torch.tensor([text.shape[1] - 1, text.shape[1]])).diff():
                reader, logits = self._begin(text)  # The cache holds keys of the earlier frequencies.
            else:
                logits = reader.read(text[:, -1:], last_column(text[:, -1:]))

    def _begin(self, text: Tensor) -> tuple[CachedReader | PlainReader, Tensor]:
        """Return a reader that has read `text`, and the logits of each row's next token."""
        cached = self.scorer.share_prompts and self.scorer._shortcuts.caches
        reader = CachedReader(self.scorer.model) if cached else PlainReader(self.scorer.model)
        text, text_of_row = text.unique(dim=0, return_inverse=True)
        logits = reader.read(text, last_column(text))[text_of_row]
        reader.select(text_of_row)
        return reader, logits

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
