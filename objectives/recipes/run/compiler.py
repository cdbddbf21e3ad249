"""Finding out whether ``--compile`` can work on this machine."""

import torch

from objectives.recipes.run.errors import first_line, note


def can_compile(device: torch.device) -> bool:
    """Try ``torch.compile`` on a small function. If it fails, say why."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except RuntimeError as error:
        reason = first_line(getattr(error, "inner_exception", error))
        note(f"--compile does not work here ({reason}), so the update runs in eager mode.")
        return False
    return True
