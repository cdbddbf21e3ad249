"""Loading a model or an adapter from a folder or from the Hugging Face Hub."""

from pathlib import Path
from typing import Any

import torch

from objectives._utils.extras import require
from objectives.recipes.grpo.model.state import fingerprint

_LORA_ALPHA = 32  # the same at every rank, so that one learning rate suits them all


class Pretrained:
    """What ``--model`` or ``--teacher`` names: a whole model, or a PEFT adapter on top of a base model.

    Attributes:
        fingerprints: Hashes of the weights that were loaded, under "base" and, if there is one, "adapter".
    """

    def __init__(self, name: str, dtype: str, device: torch.device) -> None:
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
        self._base = self._name if self.adapter is None else self.adapter.base_model_name_or_path
        # Most CPUs are slow in bfloat16.
        self._frozen_dtype = "float32" if dtype == "auto" and device.type == "cpu" else dtype
        self.fingerprints: dict[str, str] = {}

    def tokenizer(self) -> Any:
        has_own = self.adapter is None or self._hf.utils.has_file(self._name, "tokenizer_config.json")
        where = self._name if has_own else self._base
        return self._hf.AutoTokenizer.from_pretrained(where, trust_remote_code=False)

    def frozen(self) -> Any:
        """Load the model to score with."""
        return self._load(self._frozen_dtype, is_trainable=False).requires_grad_(False)

    def trainable(self, lora_rank: int | None) -> Any:
        """Load the model to train. The trained weights, all of them or only an adapter's, are float32."""
        if self.adapter is not None:
            if lora_rank not in (None, rank := getattr(self.adapter, "r", None)):
                raise ValueError(f"it is an adapter of rank {rank}. Leave out --lora-rank {lora_rank}.")
            return self._load(self._frozen_dtype, is_trainable=True)
        if lora_rank is None:
            return self._load("float32", is_trainable=True)
        peft = require("peft", "lm")
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=lora_rank, lora_alpha=_LORA_ALPHA, target_modules="all-linear"
        )
        return peft.get_peft_model(self._load(self._frozen_dtype, is_trainable=True), lora)

    def _load(self, dtype: str, *, is_trainable: bool) -> Any:
        # For "auto", Transformers takes the dtype that the configuration names, or else that of the weights.
        model = self._hf.AutoModelForCausalLM.from_pretrained(
            self._base, dtype=dtype, trust_remote_code=False
        )
        if model.dtype not in (torch.bfloat16, torch.float32):  # float16 loses small gradients
            return self._load("float32", is_trainable=is_trainable)
        self.fingerprints["base"] = fingerprint(dict(model.named_parameters()))
        if self.adapter is None:
            return model
        peft = require("peft", "lm")
        model = peft.PeftModel.from_pretrained(model, self._name, is_trainable=is_trainable)
        self.fingerprints["adapter"] = fingerprint(
            peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        )
        return model
