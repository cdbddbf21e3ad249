"""Reading a model or an adapter, and choosing which of its weights are trained, in which precision."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from objectives._utils.extras import require

_LORA_ALPHA = 32  # the same at every rank, so that one learning rate suits them all


class Source:
    """What ``--model`` or ``--teacher`` names: a whole model, or a PEFT adapter on top of `base`."""

    def __init__(self, name: str) -> None:
        self._hf = require("transformers", "lm")
        self._hf.logging.disable_progress_bar()
        folder = Path(name).expanduser()
        if name.startswith((".", "/", "~")) and not folder.is_dir():
            raise FileNotFoundError("there is no such folder.")
        # An adapter records where its base is, and is read from other folders too.
        self._name = str(folder.resolve()) if folder.is_dir() else name
        self.adapter = None
        if self._hf.utils.find_adapter_config_file(self._name):
            self.adapter = require("peft", "lm").PeftConfig.from_pretrained(self._name)
        self.base = self._name if self.adapter is None else self.adapter.base_model_name_or_path
        stored = self._hf.AutoConfig.from_pretrained(self.base, trust_remote_code=False).dtype
        self.stored_dtype = stored if stored in (torch.bfloat16, torch.float16) else torch.float32

    def frozen_dtype(self, option: str, device: torch.device) -> torch.dtype:
        """What ``--dtype`` means here. Most CPUs are slow in bfloat16, and float16 loses small gradients."""
        if option != "auto":
            return getattr(torch, option)
        is_fast = self.stored_dtype == torch.bfloat16 and device.type != "cpu"
        return torch.bfloat16 if is_fast else torch.float32

    def tokenizer(self) -> Any:
        has_own = self.adapter is None or self._hf.utils.has_file(self._name, "tokenizer_config.json")
        where = self._name if has_own else self.base
        return self._hf.AutoTokenizer.from_pretrained(where, trust_remote_code=False)

    def frozen(self, dtype: torch.dtype) -> Any:
        """The model, to score with."""
        return self._load(dtype, is_trainable=False).requires_grad_(False)

    def trainable(self, lora_rank: int | None, frozen_dtype: torch.dtype) -> Any:
        """The model, with the weights to train in float32: all of them, or only an adapter's."""
        if self.adapter is not None:
            if lora_rank not in (None, rank := getattr(self.adapter, "r", None)):
                raise ValueError(f"it is an adapter of rank {rank}. Leave out --lora-rank {lora_rank}.")
            return self._load(frozen_dtype, is_trainable=True)
        if lora_rank is None:
            return self._load(torch.float32, is_trainable=True)
        peft = require("peft", "lm")
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=lora_rank, lora_alpha=_LORA_ALPHA, target_modules="all-linear"
        )
        return peft.get_peft_model(self._load(frozen_dtype, is_trainable=True), lora)

    def _load(self, dtype: torch.dtype, *, is_trainable: bool) -> Any:
        model = self._hf.AutoModelForCausalLM.from_pretrained(self.base, dtype=dtype, trust_remote_code=False)
        if self.adapter is None:
            return model
        return require("peft", "lm").PeftModel.from_pretrained(model, self._name, is_trainable=is_trainable)


class TrainedWeights:
    """A network's state without its frozen weights, which come again from ``--model``."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        named = network.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, weight in named if not weight.requires_grad}

    def parameters(self) -> Iterator[nn.Parameter]:
        """The frozen ones too, since they are as much work for the run's threads."""
        return self._network.parameters()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: v for name, v in self._network.state_dict().items() if name not in self._frozen}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        missing, unexpected = self._network.load_state_dict(state, strict=False)
        if wrong := [*unexpected, *(name for name in missing if name not in self._frozen)]:
            raise RuntimeError(f"only one of them has {wrong[0]}")
