"""The state of an environment's ``np_random``, whichever kind of generator that is."""

import random
from typing import Any

import numpy as np
import torch


def generator_state(generator: Any) -> Any:
    """Return the generator's state, or None for an unknown kind of generator."""
    match generator:
        case np.random.Generator():
            return generator.bit_generator.state
        case np.random.RandomState():
            return generator.get_state(legacy=False)
        case random.Random():
            return generator.getstate()
        case torch.Generator():
            return generator.get_state()
    return None


def restore_generator(env: Any, state: Any) -> None:
    """Set the state in place, since others may hold the generator. Replace it only if its kind differs."""
    if state is None:
        return
    if _kind(generator_state(env.np_random)) != _kind(state):
        env.np_random = _new_generator(state)
    match env.np_random:
        case np.random.Generator():
            env.np_random.bit_generator.state = state
        case random.Random():
            env.np_random.setstate(state)
        case _:
            env.np_random.set_state(state)


def _kind(state: Any) -> Any:
    return (state["bit_generator"], "gauss" in state) if isinstance(state, dict) else type(state)


def _new_generator(state: Any) -> Any:
    if not isinstance(state, dict):
        return torch.Generator() if isinstance(state, torch.Tensor) else random.Random()
    bits = getattr(np.random, state["bit_generator"])()
    return np.random.RandomState(bits) if "gauss" in state else np.random.Generator(bits)
