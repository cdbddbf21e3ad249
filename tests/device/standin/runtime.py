"""`torch.standin`: what torch asks of a device's module, by the names of `torch.cuda`."""

import torch

Stream, Event = torch.Stream, torch.Event
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index
current_stream = torch.accelerator.current_stream
synchronize = torch.accelerator.synchronize


def is_available():
    return True


is_initialized = is_available


def _is_in_bad_fork():
    return False


def device_count():
    return 2


def device(where):
    return torch.accelerator.device_index(_index(where))


def stream(given):
    return given


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    for index in range(device_count()):
        torch.ops.standin.generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return torch.ops.standin.generator(_index(device)).get_state()


def set_rng_state(state, device=None):
    torch.ops.standin.generator(_index(device)).set_state(state)


def _index(where):
    index = where if isinstance(where, int | None) else torch.device(where).index
    return current_device() if index is None else index
