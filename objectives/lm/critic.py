"""A Hugging Face classifier, such as a reward model, as the critic of a loss."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from transformers.modeling_outputs import TokenClassifierOutput

from objectives._utils.checks import check_type
from objectives._utils.numerics import widen
from objectives._utils.settings import Settings
from objectives._utils.sharding import refusing_sharded_tensordicts
from objectives.batch.layout import Tokens
from objectives.lm._calls import Planner, spread
from objectives.lm._inputs import input_names, read_inputs
from objectives.lm._lengths import length_limits
from objectives.lm._patches import calling_model, replaced_forward
from objectives.lm._readers import input_device, transformer_of
from objectives.lm._text import read_sequences, text_keys


class TokenCritic(Settings, TensorDictModuleBase):
    """Writes `state_value` from a causal model for sequence or token classification with one label.

    The value at position `t` is the model's score of the text before `tokens[:, t]`. It is 0 where
    `token_mask` is false. As in `TokenScorer`, each sequence is scored as if it were alone, whether it is
    padded or packed, and dropout is off.

    Args:
        model: Such as a reward model. It may be wrapped by PEFT.
        layout: The keys to read and write.

    Examples:
        >>> from tensordict import TensorDict
        >>> from transformers import GPT2Config, GPT2ForSequenceClassification
        >>> model = GPT2ForSequenceClassification(GPT2Config(n_embd=12, n_layer=1, num_labels=1))
        >>> tokens = torch.tensor([[5, 6, 7, 8]])
        >>> batch = TensorDict(tokens=tokens, attention_mask=tokens > 0, token_mask=tokens > 6, batch_size=1)
        >>> TokenCritic(model)(batch)["state_value"] != 0
        tensor([[False, False,  True,  True]])
    """

    optional_in_keys: list[NestedKey]
    is_deterministic = True

    def __init__(self, model: nn.Module, *, layout: Tokens = Tokens()) -> None:
        super().__init__()
        check_type("layout", layout, Tokens, "Tokens()")
        _check(model)
        self.model, self.layout = model, layout

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("model", "layout") and hasattr(self, "layout"):
            self.in_keys, optional = text_keys(self.layout)
            self.optional_in_keys = [*optional, *input_names(self.model)]
            self.out_keys = [self.layout.state_value]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        text, chosen = read_sequences(batch, self.layout, self.model)
        inputs = read_inputs(batch, input_names(self.model) if len(text.starts) else [], chosen.shape)
        limits = length_limits(self.model)
        calls = Planner(self.model, text, inputs, limits).calls()
        with refusing_sharded_tensordicts(self), calling_model(self.model):
            limits.reset_rope(self.model)
            values = [_scores(self.model, text.ids[c.grid], **c.arguments)[c.predicts()] for c in calls]
        return batch.set(self.layout.state_value, spread(calls, values, chosen.shape))


def _head(model: nn.Module) -> Any:
    transformer = transformer_of(model)
    return getattr(transformer, "score", getattr(transformer, "classifier", None))


def _scores(model: nn.Module, tokens: Tensor, **arguments: Any) -> Tensor:
    """Return the score of the text up to each of `tokens`, `[R, W]`, which are padded on the right."""
    transformer, ids = transformer_of(model), tokens.clamp(min=0)

    def unpooled(**given: Any) -> TokenClassifierOutput:
        given = {name: value for name, value in given.items() if value is not None} | {"use_cache": False}
        return TokenClassifierOutput(logits=_head(model)(transformer.base_model(**given)[0]))

    with replaced_forward(transformer, unpooled):  # inside the model's call, where sharded weights are whole
        logits = model(input_ids=ids, **{"attention_mask": torch.ones_like(ids), **arguments}).logits
    return widen(logits[:, -ids.shape[1] :, 0]).to(ids.device)


@torch.no_grad()
def _check(model: nn.Module) -> None:
    """Refuse a model unless `_scores` gives for the start of a text what the model gives for that alone."""
    advice = "Load a decoder with AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)."
    if _head(model) is None or transformer_of(model).config.num_labels != 1:
        raise ValueError(
            f"model must be a classifier with one label, but is a {type(model).__name__}. {advice}"
        )
    tokens = torch.tensor([[4, 7, 3, 6, 5], [4, 7, 3, 5, 4]], device=input_device(model))
    with calling_model(model), torch.autocast(tokens.device.type, enabled=False):
        try:
            scores = _scores(model, tokens)
        except (TypeError, IndexError) as error:  # a head that takes one vector for the whole text
            raise ValueError(f"{type(model).__name__} gives no score for each token. {advice}") from error
        own = model(input_ids=tokens[:1], attention_mask=torch.ones_like(tokens[:1])).logits.flatten()[-1]
    size, full_precision = scores.abs().max(), torch.finfo(transformer_of(model).dtype).bits >= 32
    sees_ahead = (scores[0, :3] - scores[1, :3]).abs().max() > size * (1e-5 if full_precision else 0.02)
    if sees_ahead or (scores[0, -1] - own).abs() > size * (1e-3 if full_precision else 0.1):
        raise ValueError(
            f"{type(model).__name__} is not causal, or does not score a text at its last token, so it has no "
            f"value for the text before a token. {advice}"
        )
