"""A Hugging Face causal model as the actor of a loss."""

from functools import partial

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from objectives._utils.checks import check_count
from objectives.batch.layout import Tokens
from objectives.lm._head import Head, Scored
from objectives.lm._patches import without_dropout
from objectives.lm._policy import Policy
from objectives.lm._readers import PAD, CachedReader, PlainReader, StandIn, packed_columns
from objectives.lm._shortcuts import find_shortcuts
from objectives.lm._text import read_ids, read_mask, read_text

TEACHER_IDS, TEACHER_LOG_PROB, STUDENT_LOG_PROB = "teacher_topk_ids", "teacher_topk_log_prob", "topk_log_prob"


class TokenScorer(TensorDictModuleBase):
    """Writes the log-prob of each chosen token, and 0 at other positions.

    It reads `tokens`, `attention_mask` and `token_mask`, all `[B, T]`, with padding on any side. Dropout is
    off during the call, whatever the model's mode. Logits are computed at the chosen positions only, and
    rows that have the same prompt run it once. A `TokenSampler` draws from this same distribution.

    If the batch has `teacher_topk_ids`, `[B, T, K]`, their log-probs are written as `topk_log_prob`.

    Args:
        model: Any Hugging Face causal language model, also one wrapped by PEFT.
        temperature: Divides the logits. It is a plain attribute, which may be changed.
        top_k: Keep only this many of the likeliest tokens.
        top_p: Keep only the likeliest tokens that together reach this probability.
        entropy: Whether to write `entropy` too.
        teacher_top_k: Makes this scorer a teacher. It then runs without gradient, and also writes that many
            of the likeliest tokens as `teacher_topk_ids` and `teacher_topk_log_prob`, `[B, T, K]`.
        share_prompts: Whether to use the key-value cache, where the model allows. It changes only the cost.
        layout: The keys to read and write.
    """

    _likeliest = 0

    def __init__(
        self,
        model: nn.Module,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        entropy: bool = False,
        teacher_top_k: int | None = None,
        share_prompts: bool = True,
        layout: Tokens = Tokens(),
    ) -> None:
        super().__init__()
        Policy(temperature, top_k, top_p)
        if teacher_top_k is not None:
            check_count("teacher_top_k", teacher_top_k)
        self._likeliest = teacher_top_k or 0
        self._shortcuts = find_shortcuts(model)
        self.model, self.layout, self.share_prompts = model, layout, share_prompts
        self.temperature, self.top_k, self.top_p, self._entropy = temperature, top_k, top_p, entropy
        self.in_keys = [layout.tokens, layout.attention_mask, layout.token_mask]
        self.out_keys = [layout.log_prob, layout.entropy] if entropy else [layout.log_prob]
        self.in_keys += [] if teacher_top_k else [TEACHER_IDS]
        self.out_keys += [TEACHER_IDS, TEACHER_LOG_PROB] if teacher_top_k else [STUDENT_LOG_PROB]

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
        ids = text[chosen][:, None]
        if not self._likeliest and TEACHER_IDS in batch:
            ids = torch.cat([ids, read_ids(batch, TEACHER_IDS, chosen, self.model)], 1)
        head = Head(self.model, self._shortcuts, self._policy(), self._entropy, self._likeliest, None)
        with (
            without_dropout(self.model),
            torch.set_grad_enabled(torch.is_grad_enabled() and not self._likeliest),
        ):
            found = head.score(partial(self._predict, text, chosen), ids)
        for key, flat in self._entries(found).items():
            batch.set(key, flat.new_zeros(*chosen.shape, *flat.shape[1:]).index_put((chosen,), flat))
        return batch

    def _entries(self, found: Scored) -> dict[NestedKey, Tensor]:
        entries = {self.layout.log_prob: found.log_probs[:, 0]}
        if self._entropy:
            entries[self.layout.entropy] = found.entropy[:, 0]
        if self._likeliest:
            entries |= {TEACHER_IDS: found.ids[:, 1:], TEACHER_LOG_PROB: found.log_probs[:, 1:]}
        elif found.ids.shape[1] > 1:
            entries[STUDENT_LOG_PROB] = found.log_probs[:, 1:]
        return entries

    def _policy(self) -> Policy:
        return Policy(self.temperature, self.top_k, self.top_p)

    def _predict(self, text: Tensor, chosen: Tensor, head: StandIn | None = None) -> Tensor:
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
