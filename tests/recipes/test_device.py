"""A GPU that the installed torch cannot use, with the errors that torch and CUDA give for it."""

import pytest
import torch

from objectives.recipes.run import RunError, choose_device

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
)
V100 = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be"


def with_a_gpu_that_raises(monkeypatch, message):
    def launch(*args, **kwargs):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", launch)


@pytest.mark.parametrize(
    ("error", "cause"), [(OLD_DRIVER, "newer NVIDIA driver"), (V100, "no code for this GPU")]
)
def test_the_cause_and_what_to_install_are_named(monkeypatch, capsys, error, cause):
    with_a_gpu_that_raises(monkeypatch, error)
    with pytest.raises(RunError, match=f"CUDA 13.0 .*{cause}.*cu126"):
        choose_device("cuda")
    assert choose_device("auto") == torch.device("cpu")
    printed = capsys.readouterr().err
    assert all(words in printed for words in ("runs on the CPU", cause, "cu126"))


def test_a_gpu_that_is_only_full_is_not_given_up_for_the_cpu(monkeypatch):
    with_a_gpu_that_raises(monkeypatch, "CUDA error: out of memory")
    with pytest.raises(RunError, match="out of memory"):
        choose_device("auto")
