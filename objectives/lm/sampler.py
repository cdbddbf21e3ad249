"""A Hugging Face causal model as the policy of a collector."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoTokenizer

from objectives._utils.checks import check_count, check_type
from objectives._utils.settings import Settings
from objectives.lm._inputs import input_names
from objectives.lm._lengths import LengthLimits, length_limits
from objectives.lm._lockstep import in_lockstep
from objectives.lm._patches import calling_model
from objectives.lm._readers import PAD, CachedReader, PlainReader, last_column, packed_columns, transformer_of
from objectives.lm._text import read_per_token, read_text
from objectives.lm.scorer import TokenScorer

_saved_tokenizer = functools.cache(AutoTokenizer.from_pretrained)


class _Draw(NamedTuple):
    """The next token of each row that is still writing."""

    rows: Tensor
    tokens: Tensor
    log_prob: Tensor
    ends: Tensor


class TokenSampler(Settings, TensorDictModuleBase):
    """Answers prompts by sampling from the same distribution that `scorer` scores.

    It reads `prompt` and `prompt_mask`, `[B, P]`. It writes `tokens`, `attention_mask`, `token_mask` and
    `generation_log_prob`, which are `[B, P + max_new_tokens]`. An answer includes its end token, and `ended`,
    `[B, 1]`, says whether it ended by itself.

    If the batch already holds answers, each prompt must begin with its row's tokens up to the last answer's
    end. The new answer is then one more turn of that row.

    The temperature, `top_k` and `top_p` are the scorer's, and those in the model's `generation_config` are
    ignored. Under FSDP2, all ranks that share the weights must call the sampler together.

    Args:
        scorer: The model, its sampling settings, and the keys to write.
        max_new_tokens: The most tokens in an answer.
        end_tokens: The ids that end an answer. By default, those in the model's `generation_config`. That
            may lack the chat template's end-of-turn token, which the `end_tokens` of a `TextEnv` include.
        stop: Strings that end an answer too. It keeps the token that completes the string. The sampler then
            also writes `stopped`, which is true where an answer ended in this way.
        tokenizer: Decodes the answers for `stop`. By default, the one that is saved with the model.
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
        stop: str | Sequence[str] | None = None,
        tokenizer: Any = None,
        greedy: bool = False,
        generator: torch.Generator | None = None,
        prompt_key: NestedKey = "prompt",
        prompt_mask_key: NestedKey = "prompt_mask",
    ) -> None:
        super().__init__()
        if not isinstance(scorer, TokenScorer):
            raise ValueError(f"scorer is a {type(scorer).__name__}. Pass TokenScorer(model).")
        check_count("max_new_tokens", max_new_tokens)
        if generator is not None:
            check_type("generator", generator, torch.Generator, "a torch.Generator")
        if not scorer._shortcuts.can_continue(scorer.model):
            warnings.warn(
                f"{type(scorer.model).__name__} cannot continue a padded batch from its cache, "
                "so each new token runs the whole text again, which is slow.",
                stacklevel=2,
            )
        if end_tokens is None:
            end_tokens = transformer_of(scorer.model).generation_config.eos_token_id
        self.end_tokens = [end_tokens] if isinstance(end_tokens, int) else list(end_tokens or ())
        self.stop = [stop] if isinstance(stop, str) else list(stop or ())
        if any(isinstance(token, str) for token in self.end_tokens):
            raise ValueError(f"end_tokens must be token ids, got {end_tokens!r}. Pass strings as stop=.")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must be strings that are not empty, got {stop!r}.")
        self.scorer, self.max_new_tokens, self.tokenizer = scorer, max_new_tokens, tokenizer
        self.greedy, self.generator = greedy, generator
        self.prompt_key, self.prompt_mask_key = prompt_key, prompt_mask_key
        if self.stop:
            self._decoder()
        self._declare()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("scorer", "stop", "prompt_key", "prompt_mask_key") and hasattr(self, "out_keys"):
            self._declare()

    def _declare(self) -> None:
        self.in_keys, self.out_keys = (
            [self.prompt_key, self.prompt_mask_key],
            list(filter(None, self._keys())),
        )

    @torch.no_grad()
    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        prompts = self._prompts(batch)
        start = prompts.shape[1]
        text = pad(prompts, (0, self.max_new_tokens), value=PAD)
        dtype = torch.promote_types(transformer_of(self.scorer.model).dtype, torch.float32)
        log_prob, chosen = torch.zeros_like(text, dtype=dtype), torch.zeros_like(text, dtype=torch.bool)
        self._keep_earlier_turns(batch, text, chosen, log_prob)
        ended = chosen.new_zeros(len(text), 1)
        limits = length_limits(self.scorer.model)
        with calling_model(self.scorer.model), in_lockstep(self.scorer.model):
            for rows in self._groups(prompts, limits):
                draws = self._draws(prompts[rows], rows, limits)
                for column, draw in zip(range(start, text.shape[1]), draws, strict=False):
                    at = draw.rows, column
                    text[at], log_prob[at], chosen[at] = draw.tokens, draw.log_prob.to(dtype), True
                    ended[draw.rows, 0] = draw.ends
        real, padding = text != PAD, self.end_tokens[0] if self.end_tokens else 0
        has_end_token = torch.isin(text[:, start:], text.new_tensor(self.end_tokens)).any(1, keepdim=True)
        entries = [text.masked_fill(~real, padding), real, chosen, log_prob]
        if self.scorer.layout.attention_mask is None:  # Only padding on the right does without a mask.
            columns = (~real).argsort(dim=1, stable=True)
            entries = [entry.gather(1, columns) for entry in entries]
        named = zip(self._keys(), [*entries, ended, ended & ~has_end_token], strict=True)
        return batch.update({key: entry for key, entry in named if key is not None})

    def _keys(self) -> list[NestedKey | None]:
        layout = self.scorer.layout
        per_token = [layout.tokens, layout.attention_mask, layout.token_mask, layout.generation_log_prob]
        return [*per_token, "ended", "stopped" if self.stop else None]

    def _keep_earlier_turns(
        self, batch: TensorDictBase, text: Tensor, chosen: Tensor, log_prob: Tensor
    ) -> None:
        """Copy the mask and the log-probs of the answers that the batch holds to their places in `text`."""
        layout, keys = self.scorer.layout, batch.keys(True)
        if layout.tokens not in keys or layout.token_mask not in keys:
            return
        if "collector" in keys and "next" not in keys:  # a collector hands on the last step's outputs
            return
        was_chosen = read_per_token(batch, layout.token_mask, layout.tokens).bool()
        before = read_text(batch, layout.tokens, layout.attention_mask, self.scorer.model)
        answered = (before != PAD) & (was_chosen.flip(1).cumsum(1).flip(1) > 0)
        same = (text != PAD) & ((text != PAD).cumsum(1) <= answered.sum(1, keepdim=True))
        if not (same.sum(1).equal(answered.sum(1)) and text[same].equal(before[answered])):
            raise ValueError(
                f'The batch already holds answers, and "{self.prompt_key}" does not continue them, so they '
                f'would be lost. To add a turn, make the prompt "{layout.tokens}" and what follows them. To '
                "answer again, pass batch.exclude(*sampler.out_keys)."
            )
        if was_chosen.any():
            earlier = read_per_token(batch, layout.generation_log_prob, layout.tokens)
            chosen[same], log_prob[same] = was_chosen[answered], earlier[answered].to(log_prob.dtype)

    def _decoder(self) -> Any:
        name = transformer_of(self.scorer.model).name_or_path
        if self.tokenizer is None and not name:
            raise ValueError("stop= needs tokenizer=, since this model was not loaded with one.")
        return _saved_tokenizer(name) if self.tokenizer is None else self.tokenizer

    def _stops(self, answers: Tensor) -> Tensor:
        """Whether each answer's newest token completes a stop string. A token is at least one byte."""
        tails = answers[:, -max(len(text.encode()) for text in self.stop) - 1 :].tolist()
        texts = self._decoder().batch_decode(tails, clean_up_tokenization_spaces=False)
        return answers.new_tensor([any(stop in text for stop in self.stop) for text in texts]).bool()

    def _prompts(self, batch: TensorDictBase) -> Tensor:
        prompts = read_text(batch, self.prompt_key, self.prompt_mask_key, self.scorer.model)
        empty = (prompts == PAD).all(1)
        if empty.any():
            raise ValueError(
                f'Row {int(empty.nonzero()[0])} has no prompt: "{self.prompt_mask_key}" is all false.'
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
        start, (reader, logits) = text.shape[1], self._begin(text)
        while True:
            log_probs = self.scorer._settings().log_softmax(logits)
            tokens = self._choose(log_probs)
            text, ends = torch.cat([text, tokens], 1), (tokens == end_tokens).any(1)
            if self.stop:
                ends |= self._stops(text[:, start:])
            yield _Draw(rows, tokens[:, 0], log_probs.gather(1, tokens)[:, 0], ends)
            writing = (~ends).nonzero()[:, 0]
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
        cached = self.scorer.share_prompts and self.scorer._shortcuts.can_continue(self.scorer.model)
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
