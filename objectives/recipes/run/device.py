"""The device that ``--device`` names, and why it cannot be used if it cannot."""

import os

import torch

from objectives.recipes.run.errors import RunError, first_line, note

# By the words of CUDA's error. Torch's default build is for the newest CUDA, which drops older GPUs.
_MISFITS = {
    "driver": "needs a newer NVIDIA driver. Update it (CUDA 13 needs 580), or install",
    "no kernel image": "has no code for this GPU. For a V100 or an older one, install",
}


def choose_device(name: str) -> torch.device:
    """Return the device that ``--device`` names. Under ``torchrun``, "cuda" is this process's own GPU."""
    # Unlike is_available, the count includes a GPU whose driver is too old.
    kind = ("cuda" if torch.cuda.device_count() else "cpu") if name == "auto" else name
    own = f"{kind}:{os.environ.get('LOCAL_RANK', 0)}" if kind != "cpu" and kind.isidentifier() else kind
    try:
        torch.ones((), device=own).add(1).item()  # which launches a kernel
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = first_line(error).partition(". ")[0]
        misfit = next((text for sign, text in _MISFITS.items() if sign in reason), None)
        if misfit and torch.cuda.device_count():
            reason = f"torch's build for CUDA {torch.version.cuda} {misfit} its build for CUDA 12.6 (cu126)"
            if name == "auto":
                note(f"warning: this runs on the CPU, since {reason}.")
                return torch.device("cpu")
        raise RunError(f"--device {kind} cannot be used: {reason}. Try --device cpu.") from error
    device = torch.device(own)
    return torch.device("cpu") if device.type == "cpu" else device  # a collector would copy for "cpu:0"
