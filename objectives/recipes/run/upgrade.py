"""Upgrades the options and checkpoints of earlier formats as they are read. No other recipe code knows them.

Format 1 has two forms. The first recorded no options in its checkpoints, and the second added entries.
"""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from objectives.recipes.run.errors import RunError

FORMAT = 2

_FORMER_PPO = {"threads": 0, "network": "mlp", "gae_lambda": 0.95, "init_std": 1.0}
_FORMER_PPO |= {"adaptive_lr": None, "recompute_advantages": False, "entropy_coef": 0.0}
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _FORMER_PPO,
    "mappo": _FORMER_PPO,
    "grpo": {"threads": 0, "dtype": "float32", "template_columns": False},
}
_WINDOWS = "windows-1252"


def require_known_format(path: Path, found: object) -> None:
    """Refuse a file that a later release wrote."""
    if found not in range(1, FORMAT + 1):
        raise RunError(f"{path} has format {found}, not {FORMAT}. Upgrade tdobjectives to read it.")


def former_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """For a run that lacks an option, the value that does what it did, where today's default would not."""
    former = dict(_FORMER_DEFAULTS.get(str(options.get("recipe")), {}))
    if options.get("recipe") == "grpo":
        encoding, eval_encoding = (_encoding_of(options.get(name)) for name in ("data", "eval_data"))
        if encoding == _WINDOWS:
            former["encoding"] = encoding
        if _WINDOWS in (encoding, eval_encoding) and encoding != eval_encoding:
            former["eval_encoding"] = eval_encoding
    return former


def _encoding_of(name: Any) -> str | None:
    """Format 1 read a text file that was not Unicode as Windows-1252."""
    if not os.path.isfile(str(name or "")) or (raw := Path(name).read_bytes()).startswith(b"PAR1"):
        return None
    try:
        raw.decode(encoding := json.detect_encoding(raw))
    except UnicodeDecodeError:
        return _WINDOWS
    return encoding


def upgraded_options(saved: dict[str, Any]) -> dict[str, Any]:
    """The options of a ``config.json`` or a checkpoint, in today's format."""
    without_data = {"recipe": saved.get("recipe")}  # spares reading the files
    return {**former_defaults(without_data if "encoding" in saved else saved), **saved}


def upgraded_checkpoint(state: dict[str, Any], read_options: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A checkpoint in today's format. `read_options` returns those of its folder's ``config.json``."""
    if state["format"] == FORMAT:
        return state
    options = upgraded_options(state.get("options") or _options_in_force(state["shared"], read_options()))
    for parts in state["per_rank"]:
        if options.get("recipe") == "grpo":
            state["shared"]["fingerprints"] = {}
            _upgrade_rollouts(parts["rollouts"], options.get("data"))
        elif options.get("recipe") in ("ppo", "mappo"):
            parts["env"].setdefault("in_flight", None)
            parts["env"]["spaces"] = parts["env"].pop("meanings", None)
    return {**state, "format": FORMAT, "options": options}


def _upgrade_rollouts(rollouts: dict[str, Any], data: str | None) -> None:
    if "data" not in rollouts or (data is not None and _has_padded_tools(Path(data))):
        rollouts["data"] = None  # no hash of the data to compare with
    if "next" in (waiting := rollouts.get("next") or {}):  # the first form rewarded a batch as it was sampled
        del waiting["next"]
        rollouts["env"]["batches_done"] -= 1


def _has_padded_tools(data: Path) -> bool:
    """Format 1 hashed the nulls with which Parquet and Arrow pad tools. Their files spell out the columns."""
    files = [
        file for file in (data, *data.rglob("*")) if file.suffix in (".parquet", ".arrow") and file.is_file()
    ]
    return any(re.search(rb"tool_calls|tools|chat_template_kwargs", file.read_bytes()) for file in files)


def _options_in_force(shared: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """``config.json`` may have been edited since. Two options are state too, so the checkpoint tells them."""
    if options.get("recipe") == "grpo":
        options["lr"] = shared["optimizer"]["param_groups"][0]["lr"]
    for name, value in {**shared.get("loss", {}), **shared.get("kl", {})}.items():
        is_fixed_penalty = name in ("coef", "terms.kl.kl.coef") and options.get("kl_target") is None
        if is_fixed_penalty and not math.isclose(value, options.get("kl_coef") or 0, rel_tol=1e-6):
            options["kl_coef"] = float(value)
    return options
