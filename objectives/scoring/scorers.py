"""Choosing the way to score an actor."""

from torch import nn

from objectives._utils.keys import show, show_all
from objectives.batch.layout import Layout, Steps
from objectives.scoring.drawn import DistributionScorer
from objectives.scoring.modules import check_module, keys_out
from objectives.scoring.plan import Draw, plan
from objectives.scoring.written import WrittenScorer

Scorer = WrittenScorer | DistributionScorer


def scorer_for(actor: nn.Module | None, layout: Layout) -> Scorer:
    if actor is None:
        return WrittenScorer(None, layout)
    check_module("actor", actor)
    if isinstance(layout, Steps):
        stages = plan(actor)
        if any(isinstance(stage, Draw) for stage in stages):
            return DistributionScorer(actor, stages, layout)
    if not any(place in keys_out(actor) for place in layout._places(layout.log_prob)):
        raise KeyError(
            f"The actor gives no log-prob: it writes {show_all(keys_out(actor))}, "
            f"not {show(layout.log_prob)}. "
            "Make it write that key, or use a ProbabilisticActor with layout=Steps() or Agents(). "
            "If this is the critic, swap the arguments."
        )
    return WrittenScorer(actor, layout)
