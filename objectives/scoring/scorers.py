"""Choosing the way to score an actor."""

from torch import nn

from objectives._utils.keys import show, show_all, with_suffix
from objectives.batch.layout import Layout
from objectives.scoring.as_written import WrittenScorer, WrittenScores
from objectives.scoring.by_head import HeadScorer, HeadScores
from objectives.scoring.modules import check_module, keys_in, keys_out, unchain
from objectives.scoring.opaque import OpaqueDraw
from objectives.scoring.stages import has_draw, stages_of

Scorer = WrittenScorer | HeadScorer
Scores = WrittenScores | HeadScores


def scorer_for(actor: nn.Module | None, layout: Layout) -> Scorer:
    """The scorer of `actor` as it is now. Keep it for one call only."""
    if actor is None:
        return WrittenScorer([], layout)
    actions = layout.action_keys()
    if actions is not None and isinstance(actor, nn.Module):
        stages = stages_of(actor)
        if has_draw(stages):
            return HeadScorer(actor, stages, layout)
    if any(place in keys_out(part) for part in unchain(actor) for place in layout.places(layout.log_prob)):
        return WrittenScorer(unchain(actor), layout)
    if actions is not None and isinstance(actor, nn.Module) and hasattr(actor, "get_dist"):
        stored = {key: with_suffix(key, "_log_prob") for key in actions or [layout.places("action")[0]]}
        return HeadScorer(actor, [OpaqueDraw(stored, None, [], keys_in(actor), actor)], layout)
    check_module("actor", actor)
    raise KeyError(
        f"The actor gives no log-prob: it writes {show_all(keys_out(actor))}, not {show(layout.log_prob)}. "
        "Make it write that key, or use a ProbabilisticActor with layout=Steps() or Agents(). "
        "If this is the critic, swap the arguments."
    )
