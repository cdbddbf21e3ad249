"""Films an episode."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.envs import ExplorationType, set_exploration_type

from objectives._utils.extras import require
from objectives.recipes.ppo.environment import reporting_failures
from objectives.recipes.run import RunError
from objectives.recipes.run.errors import first_line, note
from objectives.recipes.run.files import atomic_write

_CODECS = {".mp4": ("libx264", "yuv420p"), ".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}
_MOST_FRAMES = 10_000


def film(env: Any, policy: Any, path: Path) -> None:
    """Write the first episode of `env`'s first copy to `path`, with the policy's likeliest actions."""
    if path.suffix.lower() not in _CODECS:
        raise RunError(f"--video must end in {', '.join(_CODECS)}, but is {path}.")
    (codec, colours), ffmpeg = _CODECS[path.suffix.lower()], require("imageio_ffmpeg", "video")
    with tempfile.TemporaryDirectory() as folder, reporting_failures("in the video, "):
        draft, pictures = Path(folder) / f"video{path.suffix}", _pictures(env, policy)
        first = next(pictures)
        options = {"codec": codec, "pix_fmt_out": colours, "macro_block_size": 2, "ffmpeg_log_level": "error"}
        size = first.shape[1::-1]
        with contextlib.closing(
            ffmpeg.write_frames(str(draft), size, fps=env.render_fps, **options)
        ) as writer:
            writer.send(None)
            writer.send(first)
            for picture in pictures:
                writer.send(picture)
        with atomic_write(path) as file:
            file.write(draft.read_bytes())


def _pictures(env: Any, policy: Any) -> Iterator[np.ndarray]:
    state = env.reset()
    for _ in range(_MOST_FRAMES):
        yield _picture(env)
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            step, state = env.step_and_maybe_reset(policy(state))
        if step["next", "done"][0]:
            return
    note(f"the video ends after {_MOST_FRAMES:,} steps, before its episode does.")


def _picture(env: Any) -> np.ndarray:
    try:
        picture = np.ascontiguousarray(env.render())
    except Exception as error:  # each simulator has errors of its own, such as a missing display
        raise RunError(
            f"the environment cannot draw itself: {type(error).__name__}: {first_line(error)}"
        ) from error
    if picture.ndim != 3 or picture.shape[-1] != 3 or picture.dtype != np.uint8:
        raise RunError(
            "--video needs render() to return [height, width, 3] bytes. Give your function the parameter "
            "render_mode, and pass it on to the environment."
        )
    return picture
