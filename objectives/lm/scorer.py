"""A Hugging Face causal model as the actor of a loss, its critic, or its teacher."""

from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from objectives._utils.checks import check_count, check_number, check_type
from objectives._utils.settings import check_name, is_built_in
from objectives._utils.sharding import refusing_sharded_tensordicts
from objectives.batch.layout import Tokens
from objectives.functional.token_scores import check_temperature
from objectives.lm._calls import Call, Planner, spread
from objectives.lm._head import Head, check_sharded_alike, new_value_head
from objectives.lm._inputs import input_names, read_inputs
from objectives.lm._lengths import length_limits
from objectives.lm._patches import calling_model
from objectives.lm._readers import transformer_of
from objectives.lm._settings import SamplingSettings
from objectives.lm._shortcuts import check_one_invocation, find_shortcuts
from objectives.lm._text import SAMPLING_IDS, read_ids, read_sampling_ids, read_sequences, text_keys
from objectives.lm.balance import BALANCE, check_balance, imbalance

_TEACHER_IDS, _TEACHER_LOG_PROB, _STUDENT = "teacher_topk_ids", "teacher_topk_log_prob", "topk_log_prob"
_CHANGE_THE_KEYS = ("model", "layout", "entropy", "value_head", "balance_loss", "teacher_top_k")


class TokenScorer(TensorDictModuleBase):
    """Scores the tokens that a policy chose, with a Hugging Face causal language model.

    It reads `tokens`, `attention_mask` and `token_mask`, all `[B, T]`, and writes `log_prob`, which is 0
    where `token_mask` is false. Each sequence is scored as if it were alone, wherever its padding is. Dropout
    is off during the call, whatever mode the model is in. A `TokenSampler` draws from the same distribution.

    It also reads these entries if the batch has them. They are listed in `optional_in_keys`, and in the
    `in_keys` of a loss.

    - `position_ids` mark the sequences of a packed row.
    - Entries that the model's `forward` takes, such as `pixel_values`, are passed on to it.
    - `sampling_ids`, `[B, T, K]` padded with -1, are the tokens that the sampler kept. The softmax is over
      them, in place of `top_k` and `top_p`, at each position that has any.
    - `teacher_topk_ids`, `[B, T, K]`, are scored too, under the softmax over all tokens. The result is
      written as `topk_log_prob`.

    Args:
        model: Any Hugging Face causal language model. It may be wrapped by PEFT.
        temperature: What the logits are divided by.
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

    in_keys: list[NestedKey]
    optional_in_keys: list[NestedKey]
    optional_out_keys: list[NestedKey]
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
        self.temperature, self.top_k, self.top_p, self.entropy = temperature, top_k, top_p, entropy
        self.teacher_top_k, self.share_prompts, self.layout = teacher_top_k, share_prompts, layout
        self.model = model
        self.balance_loss = balance_loss
        self.value_head: Any = value_head

    def __setattr__(self, name: str, value: Any) -> None:
        """Check a setting and let it take effect. `Settings` would run the model's trial for each."""
        if is_built_in(self):
            check_name(self, name)
        if name == "temperature":
            check_temperature(value)
        elif name in ("top_k", "teacher_top_k") and value is not None:
            check_count(name, value)
        elif name == "top_p" and value is not None:
            check_number(name, value, above=0, high=1)
        elif name == "layout":
            check_type(name, value, Tokens, "Tokens()")
        elif name == "model":
            self._shortcuts = find_shortcuts(value)
        elif name == "balance_loss" and value:
            check_balance(self.model)
        elif name == "value_head" and not isinstance(value, nn.Module):
            value = new_value_head(self.model) if value else None
        super().__setattr__(name, value)
        if name in _CHANGE_THE_KEYS and hasattr(self, "value_head"):
            self._declare()

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        text, chosen = read_sequences(batch, self.layout, self.model)
        check_one_invocation(self.model, text)
        teacher_ids = None if self.teacher_top_k else read_ids(batch, _TEACHER_IDS, chosen, self.model)
        kept = read_sampling_ids(batch, self.layout, chosen, self.model)
        planner = Planner(
            self.model,
            text,
            read_inputs(batch, self._inputs if len(text.starts) else [], chosen.shape),
            length_limits(self.model),
            share_prompts=self.share_prompts and self._shortcuts.can_share_prompts(self.model),
            keep_packed=self._shortcuts.can_pack(self.model),
            run_to_end=self.balance_loss,
        )
        trains = torch.is_grad_enabled() and not self.teacher_top_k
        with torch.set_grad_enabled(trains), refusing_sharded_tensordicts(self), calling_model(self.model):
            if trains and self.value_head is not None:
                check_sharded_alike(self.model, self.value_head)
            planner.limits.reset_rope(self.model)
            calls = planner.calls()
            parts = [self._score(call, teacher_ids, kept) for call in calls]
        for key in parts[0]:
            batch.set(key, spread(calls, [part[key] for part in parts], chosen.shape))
        return batch

    def _score(self, call: Call, teacher_ids: Tensor | None, kept: Tensor | None) -> dict[NestedKey, Tensor]:
        """Return each entry, as a flat list over the tokens that the call predicts."""
        text = call.text
        ids = text.ids[call.predicted(), None]
        if teacher_ids is not None:
            ids = torch.cat([ids, call.at_predicted(teacher_ids)], 1)
        if self.balance_loss:
            call.arguments["output_router_logits"] = True
        head = Head(
            transformer_of(self.model),
            self._shortcuts.after_head(self.model),
            self._settings(),
            None if kept is None else call.at_predicted(kept),
            self.entropy,
            self.teacher_top_k or 0,
            self.value_head,
        )
        found = head.score(partial(call.run, self.model), ids)

        entries = {self.layout.log_prob: found.log_probs[:, 0]}
        if self.entropy:
            entries[self.layout.entropy] = found.entropy[:, 0]
        if self.value_head is not None:
            entries[self.layout.state_value] = found.value[:, 0]
        if self.balance_loss:
            entries[BALANCE] = imbalance(self.model, call.output, text.sequence[call.grid])[call.predicts()]
        if self.teacher_top_k:
            entries |= {_TEACHER_IDS: found.ids[:, 1:], _TEACHER_LOG_PROB: found.log_probs[:, 1:]}
        if teacher_ids is not None:
            entries[_STUDENT] = found.log_probs[:, 1:]
        return entries

    def _settings(self) -> SamplingSettings:
        return SamplingSettings(self.temperature, self.top_k, self.top_p)

    def _declare(self) -> None:
        layout, teaches = self.layout, bool(self.teacher_top_k)
        self._inputs = input_names(self.model)
        self.in_keys, optional = text_keys(layout)
        self.optional_in_keys = [*optional, *self._inputs, SAMPLING_IDS, *([] if teaches else [_TEACHER_IDS])]
        self.optional_out_keys = [] if teaches else [_STUDENT]
        writes = {
            layout.log_prob: True,
            layout.entropy: self.entropy,
            layout.state_value: self.value_head is not None,
            BALANCE: self.balance_loss,
            _TEACHER_IDS: teaches,
            _TEACHER_LOG_PROB: teaches,
        }
        self.out_keys = [key for key, written in writes.items() if written]
