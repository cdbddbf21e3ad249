"""The entries of a batch, beside the text, that a model's `forward` takes: images, audio, token types."""

import inspect
import re
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from objectives.lm._readers import transformer_of

# Arguments that the scorer sets itself, or that say what to return.
_NOT_DATA = re.compile(
    r"input_ids|inputs_embeds|attention_mask|position_ids|labels|(num_)?logits_to_keep"
    r"|past_\w+|\w*cache\w*|state|mems|output_\w+|return_\w+|vision_feature_\w+"
)
# These may by chance have as many patches or frames as the text has columns.
_MEDIA = re.compile(r"pixel|image(?!_patches_indices)|video|audio|feature|aspect|spatial|_states|encoder_")


def input_names(model: nn.Module) -> list[str]:
    transformer = transformer_of(model)
    forwards = (type(transformer).forward, type(transformer.base_model).forward)
    parameters = [p for forward in forwards for p in list(inspect.signature(forward).parameters.values())[1:]]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return [name for name in dict.fromkeys(named) if not _NOT_DATA.fullmatch(name)]


@dataclass(frozen=True)
class Inputs:
    """The extra entries by name. A ragged one holds, for each row, that row's own tensor or `None`."""

    per_token: dict[str, Tensor]
    per_row: dict[str, Tensor | list[Tensor | None]]

    def __bool__(self) -> bool:
        return bool(self.per_token or self.per_row)

    def at(self, rows: Tensor, columns: Tensor) -> dict[str, Tensor]:
        """Return the model's arguments for `rows`, `[R]`, with tokens taken from `columns`, `[R, W]`."""
        found = {name: entry[rows[:, None], columns] for name, entry in self.per_token.items()}
        for name, entry in self.per_row.items():
            if isinstance(entry, Tensor):
                found[name] = entry[rows]
            elif parts := [part for row in rows.tolist() if (part := entry[row]) is not None and len(part)]:
                found[name] = torch.cat(parts).to(rows.device)
        return found


def read_inputs(batch: TensorDictBase, names: list[str], shape: torch.Size) -> Inputs:
    inputs = Inputs({}, {})
    for name in names:
        if name not in batch:
            continue
        entry = _entry(batch, name)
        if isinstance(entry, Tensor) and entry.shape[:2] == shape and not _MEDIA.search(name):
            inputs.per_token[name] = entry
        elif "token_type" in name:
            raise ValueError(
                f'"{name}" must have one value per token, {list(shape)}. Pad it like the tokens.'
            )
        else:
            inputs.per_row[name] = entry
    return inputs


def _entry(batch: TensorDictBase, name: str) -> Tensor | list[Tensor | None]:
    try:
        entry = batch.get(name)
    except RuntimeError:  # a lazy stack of unequal shapes
        entry = None
    if isinstance(entry, Tensor):
        return list(entry.unbind(0)) if entry.is_nested else entry
    parts = [row[name] for row in batch.unbind(0)]
    for part in parts:
        if part is not None and not isinstance(part, Tensor):
            raise ValueError(
                f'The model takes "{name}", but a row holds a {type(part).__name__} there. '
                "Store the tensors that the model's processor returns, or rename the entry."
            )
    return parts
