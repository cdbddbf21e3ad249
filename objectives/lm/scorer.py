"""A Hugging Face causal model as the actor of a loss, its critic, or its teacher."""

from functools import partial

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from objectives._utils.checks import check_count
from objectives._utils.sharding import refusing_sharded_tensordicts
from objectives.batch.layout import Tokens
from objectives.lm._calls import Call, Planner
from objectives.lm._head import Head, check_sharded_alike, new_value_head
from objectives.lm._inputs import input_names, read_inputs
from objectives.lm._lengths import length_limits
from objectives.lm._patches import calling_model
from objectives.lm._settings import SamplingSettings
from objectives.lm._shortcuts import find_shortcuts
from objectives.lm._text import read_ids, read_sequences
from objectives.lm.balance import BALANCE, check_balance, imbalance

_TEACHER_IDS, _TEACHER_LOG_PROB, _STUDENT = "teacher_topk_ids", "teacher_topk_log_prob", "topk_log_prob"


class TokenScorer(TensorDictModuleBase):
    """Scores the tokens that a policy chose, with a Hugging Face causal language model.

    It reads `tokens`, `attention_mask` and `token_mask`, all `[B, T]`, and writes `log_prob`, which is 0
    where `token_mask` is false. Each sequence is scored as if it were alone, wherever its padding is. Dropout
    is off during the call, whatever mode the model is in. A `TokenSampler` draws from the same distribution.

    It also reads three kinds of entry if the batch has them. They are listed in `optional_in_keys`, and in
    the `in_keys` of a loss.

    - `position_ids` mark the sequences of a packed row.
    - Entries that the model's `forward` takes, such as `pixel_values`, are passed on to it.
    - `teacher_topk_ids`, `[B, T, K]`, are scored too, under the softmax over all tokens. The result is
      written as `topk_log_prob`.

    Args:
        model: Any Hugging Face causal language model. It may be wrapped by PEFT.
        temperature: What the logits are divided by. You may change this attribute later.
        top_k: Keep only this many of the likeliest tokens.
        top_p: Keep only the likeliest tokens that together reach this probability.
        entropy: Whether to write `entropy` too.
        value_head: Whether to write `state_value` too, the value before each chosen token. It comes from
            `self.value_head`, a new linear layer on the hidden state that predicts the token.
        balance_loss: Whether to write the `balance_loss` of a mixture of experts too, for `BalanceTerm`.
        teacher_top_k: Makes this scorer a teacher. It then runs without gradient, and also writes that many
            of the likeliest tokens as `teacher_topk_ids` and `teacher_topk_log_prob`, `[B, T, K]`.
        share_prompts: Whether rows with the same prompt run it once, through the key-value cache, where the
            model allows that. It changes the cost, and not the result.
        layout: The keys to read and write.

    Examples:
        >>> from tensordict import TensorDict
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> scorer = TokenScorer(GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1)), value_head=True)
        >>> tokens = torch.tensor([[5, 6, 7, 8]])
        >>> batch = TensorDict(tokens=tokens, attention_mask=tokens > 0, token_mask=tokens > 6, batch_size=1)
        >>> scorer(batch)["log_prob"].round().detach()
        tensor([[  0.,   0., -11., -11.]])
    """

    is_deterministic = True  # it turns dropout off, so a loss need not refuse a model in training mode

    def __init__(
        self,
        model: nn.Module,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        entropy: bool = False,
        value_head: bool = False,
        balance_loss: bool = False,
        teacher_top_k: int | None = None,
        share_prompts: bool = True,
        layout: Tokens = Tokens(),
    ) -> None:
        super().__init__()
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._settings()
        if teacher_top_k is not None:
            check_count("teacher_top_k", teacher_top_k)
        self._shortcuts = find_shortcuts(model)
        if balance_loss:
            check_balance(model)
        self.model, self.layout, self.share_prompts = model, layout, share_prompts
        self.value_head = new_value_head(model) if value_head else None
        self._entropy, self._balance, self._likeliest = entropy, balance_loss, teacher_top_k or 0
        self._declare()

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        text, chosen = read_sequences(batch, self.layout, self.model)
        teacher_ids = None
        if not self._likeliest and _TEACHER_IDS in batch:
            teacher_ids = read_ids(batch, _TEACHER_IDS, chosen, self.model)
        planner = Planner(
            self.model,
            text,
            read_inputs(batch, self._inputs if len(text.starts) else [], chosen.shape),
            length_limits(self.model),
            share_prompts=self.share_prompts and self._shortcuts.can_share_prompts(self.model),
            keep_packed=self._shortcuts.can_pack(self.model),
            run_to_end=self._balance,
        )
        trains = torch.is_grad_enabled() and not self._likeliest
        with torch.set_grad_enabled(trains), refusing_sharded_tensordicts(self), calling_model(self.model):
            if trains and self.value_head is not None:
                check_sharded_alike(self.model, self.value_head)
            planner.limits.reset_rope(self.model)
            calls = planner.calls()
            parts = [self._score(call, teacher_ids) for call in calls]
        tokens = torch.cat([call.predicted() for call in calls])
        for key in parts[0]:
            flat = torch.cat([part[key] for part in parts])
            zeros = flat.new_zeros(*chosen.shape, *flat.shape[1:])
            batch.set(key, zeros.index_put((text.row[tokens], text.column[tokens]), flat))
        return batch

    def _score(self, call: Call, teacher_ids: Tensor | None) -> dict[NestedKey, Tensor]:
        """Return each entry, as a flat list over the tokens that the call predicts."""
        text, tokens = call.text, call.predicted()
        ids = text.ids[tokens, None]
        if teacher_ids is not None:
            ids = torch.cat([ids, teacher_ids[text.row[tokens], text.column[tokens]]], 1)
        if self._balance:
            call.arguments["output_router_logits"] = True
        head = Head(
            self.model, self._shortcuts, self._settings(), self._entropy, self._likeliest, self.value_head
        )
        found = head.score(partial(call.run, self.model), ids)

        entries = {self.layout.log_prob: found.log_probs[:, 0]}
        if self._entropy:
            entries[self.layout.entropy] = found.entropy[:, 0]
        if self.value_head is not None:
            entries[self.layout.state_value] = found.value[:, 0]
        if self._balance:
            entries[BALANCE] = imbalance(self.model, call.output, text.sequence[call.grid])[call.predicts()]
        if self._likeliest:
            entries |= {_TEACHER_IDS: found.ids[:, 1:], _TEACHER_LOG_PROB: found.log_probs[:, 1:]}
        if teacher_ids is not None:
            entries[_STUDENT] = found.log_probs[:, 1:]
        return entries

    def _settings(self) -> SamplingSettings:
        return SamplingSettings(self.temperature, self.top_k, self.top_p)

    def _declare(self) -> None:
        layout, teaches = self.layout, bool(self._likeliest)
        self._inputs = input_names(self.model)
        optional = [layout.position_ids, *self._inputs, None if teaches else _TEACHER_IDS]
        self.in_keys = [
            key for key in (layout.tokens, layout.attention_mask, layout.token_mask) if key is not None
        ]
        self.optional_in_keys = [key for key in (layout.attention_mask, *optional) if key is not None]
        self.optional_out_keys = [] if teaches else [_STUDENT]
        writes = {
            layout.log_prob: True,
            layout.entropy: self._entropy,
            layout.state_value: self.value_head is not None,
            BALANCE: self._balance,
            _TEACHER_IDS: teaches,
            _TEACHER_LOG_PROB: teaches,
        }
        self.out_keys = [key for key, written in writes.items() if written]
