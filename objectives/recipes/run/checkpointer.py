"""Saving the parts of a run after an iteration, or after the next one has failed, and restoring them."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from objectives.recipes.run.checkpoint import load_checkpoint, save_checkpoint
from objectives.recipes.run.config import RunConfig
from objectives.recipes.run.errors import RunError, note
from objectives.recipes.run.files import sync
from objectives.recipes.run.folder import how_to_resume
from objectives.recipes.run.ranks import Ranks
from objectives.recipes.run.restoring import Stateful, edited_options, restore
from objectives.recipes.run.snapshot import Snapshot


class Checkpointer:
    """Every rank makes the same calls, and only the first one writes."""

    def __init__(
        self, folder: Path, ranks: Ranks, shared: Mapping[str, Stateful], per_rank: Mapping[str, Stateful]
    ) -> None:
        self._folder, self._ranks, self._shared, self._per_rank = folder, ranks, shared, per_rank
        self._unsaved: Snapshot | None = None
        self._saving = threading.RLock()  # the watchdog rescues from its own thread

    def record(self, progress: Mapping[str, Any], *, save: bool) -> None:
        """Save `progress` and the state of the parts, or only hold them for `rescue`."""
        self._unsaved = None
        shared = {name: part.state_dict() for name, part in self._shared.items()}
        per_rank = self._ranks.gather({name: part.state_dict() for name, part in self._per_rank.items()})
        state = {**progress, "shared": shared, "per_rank": per_rank}
        if self._ranks.rank == 0 and save:
            self._save(state)
        elif self._ranks.rank == 0:
            self._unsaved = Snapshot(state, self._shared.values())

    def rescue(self) -> None:
        """Save the iteration that is only held, unless an optimiser has stepped since."""
        with self._saving:
            unsaved, self._unsaved = self._unsaved, None
            try:
                if unsaved is not None and unsaved.is_whole():
                    self._save(unsaved.state)
                    done = unsaved.state["iteration"]
                    note(f"saved iteration {done}, the last whole one. {how_to_resume(self._folder)}")
            except (RunError, RuntimeError) as error:  # a full disk must not hide the first error
                note(f"the last whole iteration was not saved: {error}")

    def restore(self, config: RunConfig, iterations: int) -> dict[str, Any] | None:
        """Load the last checkpoint into the parts, and return it. There may be none yet."""
        folder, ranks = self._folder, self._ranks
        # The first rank goes first, since it may set a damaged file aside.
        state = load_checkpoint(folder, set_aside_damaged=True) if ranks.rank == 0 else None
        ranks.largest(0)
        state = state if ranks.rank == 0 else load_checkpoint(folder)
        if len(set(ranks.gather(state and state["iteration"]))) > 1:
            raise RunError(f"the machines see different checkpoints in {folder}. Put it on a shared disk.")
        if state is None:
            note(f"{folder} has no checkpoint yet, so the run starts over.")
            return None
        if (size := len(state["per_rank"])) != ranks.size:
            raise RunError(f"the run had {size} processes, and now has {ranks.size}. Resume it with {size}.")
        edited = edited_options(config, state["options"])
        if state["iteration"] > iterations:
            raise RunError(
                f"the run has done {state['iteration']} iterations, but is now to have {iterations}. "
                "--frames and --steps are totals: give a larger one."
            )
        restore({**self._shared, **self._per_rank}, state["shared"] | state["per_rank"][ranks.rank], edited)
        return state

    def _save(self, state: dict[str, Any]) -> None:
        with self._saving:
            sync(self._folder / "metrics.csv")  # so that no checkpoint is ever ahead of the rows
            save_checkpoint(self._folder, state)
