"""A run folder is data: the code that it names runs only if this user has trained with that code.

The record of that is in the user's own state folder, since anyone can write anything into a run folder.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from objectives._utils.extras import require
from objectives.recipes.run.errors import RunError, note
from objectives.recipes.run.functions import code_in, source_of


def remember(options: Mapping[str, Any]) -> None:
    """Record that this user trains with the code that `options` name."""
    try:
        for _, _, record in _records(options):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    except OSError as error:
        note(f"cannot record that this code is yours ({error}), so reading the run will need --trust-code.")


def require_trusted(folder: Path, options: Mapping[str, Any]) -> None:
    """Refuse `options` from `folder` if they name code that this user has not trained with."""
    for option, value, record in _records(options):
        if not record.exists():
            raise RunError(
                f'{folder / "config.json"} has "{option}": {json.dumps(value)}. You have not trained with '
                "that code and its arguments here, so it is not run. If you trust it, pass --trust-code "
                f"(trust_code=True in Python). Or name your own with --{option.replace('_', '-')}."
            )


def _records(options: Mapping[str, Any]) -> Iterator[tuple[str, str, Path]]:
    """For each piece of code: its option, its name, and the file that exists if it is trusted."""
    address = options.get("ray_address")  # what a cluster sends back is unpickled
    for option, name in code_in(options) + ([("ray_address", address)] if address else []):
        # From another folder a name may lead to another file, and a function may run its arguments.
        source = None if name is address else source_of(name)
        identity = json.dumps([option, name, source, options.get(f"{option}_kwargs")], default=str)
        records = require("platformdirs", "train").user_state_path("tdobjectives") / "trusted"
        yield option, name, records / hashlib.sha256(identity.encode()).hexdigest()
