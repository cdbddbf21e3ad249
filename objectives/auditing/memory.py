"""Whether a recurrent critic has the state that it needs."""

from collections.abc import Iterator

from objectives._utils.keys import show
from objectives.auditing.probe import Probe
from objectives.auditing.report import Finding
from objectives.scoring.modules import state_keys
from objectives.scoring.recurrent import KEEP_THE_STATE


def critic_state(probe: Probe) -> Iterator[Finding]:
    """No ratio gives this away: a collector runs only the actor, and a missing state means zeros."""
    critics = [term.critic for term in probe.terms if hasattr(term, "critic")]
    actors_own = [] if probe.actor is None else state_keys(probe.actor)
    running = probe.mask if probe.stored("is_init") is None else probe.mask & ~probe.view.flag("is_init")
    for key in dict.fromkeys(key for critic in critics for key in state_keys(critic)):
        stored = probe.stored(key)
        if key in actors_own or not running.any() or (stored is not None and stored.any()):
            continue
        found = "the batch lacks" if stored is None else "the batch holds only zeros as"
        yield Finding(
            "recurrent",
            f"The critic is recurrent, but {found} its state {show(key)}, so it starts from zeros in the "
            f"middle of episodes. {KEEP_THE_STATE}",
        )
