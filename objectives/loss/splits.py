"""Accumulates gradients over micro-batches and ranks, with the result that one batch would give."""

import contextlib
import itertools
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torchrl.modules import set_recurrent_mode

from objectives._utils.distributed import Group, rank, sum_over, world_size
from objectives._utils.internals import uncompiled
from objectives.batch.view import BatchView
from objectives.loss.objective import Objective, unwrap
from objectives.loss.reduction import Totals
from objectives.scoring.recurrent import sequence_flag, sequence_starts


def accumulate(
    loss: Any,
    batch: TensorDictBase,
    *,
    micro_batch_size: int | None = None,
    max_tokens: int | None = None,
    process_group: Group = None,
) -> TensorDictBase:
    """Add the gradient of `batch` to the parameters, part by part, and return the batch's output.

    The batch is cut along dimension 0, so a recurrent batch must be `[B, T]`. In a batch of tokens, each part
    is trimmed of the leading and trailing columns that are padding in all its rows.

    Args:
        loss: An `Objective`, which may be compiled or wrapped in DDP. DDP then synchronises once.
        batch: This rank's share, of any size.
        micro_batch_size: The most rows in a part.
        max_tokens: The most rows times columns in a part. A row that is longer makes a part alone.
        process_group: The ranks that share the batch. Default: a DDP-wrapped loss's own group.

    Returns:
        The output that `loss(batch)` would have given, on all ranks' batches, without gradient.

    Examples:
        >>> import torch, objectives as o
        >>> from tensordict import TensorDict
        >>> log_prob = torch.zeros(4, requires_grad=True)
        >>> batch = TensorDict(log_prob=log_prob, advantage=[4.0, 1.0, 1.0, 1.0], batch_size=[4])
        >>> batch["old_log_prob"] = torch.zeros(4)
        >>> o.accumulate(o.ppo(None, None), batch, micro_batch_size=3)["total"], log_prob.grad
        (tensor(-1.7500), tensor([-1.0000, -0.2500, -0.2500, -0.2500]))
    """
    objective = unwrap(loss)
    process_group = process_group or getattr(loss, "process_group", None)
    parts = BatchView(batch, objective.layout).cut(micro_batch_size, max_tokens)
    _check_sequences(objective, batch, parts)

    # One all-reduce carries the counts and every rank's number of parts.
    mine = objective.count(batch)
    counts = torch.stack([mine.decisions, mine.sequences])
    message = torch.cat([counts, counts.new_zeros(world_size(process_group))])
    message[2 + rank(process_group)].fill_(len(parts))
    message = sum_over(message, process_group)
    totals = Totals(message[0], message[1], world_size(process_group))
    if process_group is not None:  # FSDP communicates in every part, so no rank may run fewer
        nothing = batch.filter_non_tensor_data()[:0]  # TensorDict 0.10 cannot take no rows of texts
        parts += [nothing] * (int(message[2:].max()) - len(parts))

    can_defer = hasattr(loss, "no_sync") and not getattr(loss, "static_graph", False)  # torch would crash
    outs = []
    cuts: list[tuple[Tensor, Tensor]] = []
    for index, part in enumerate(parts, start=1):
        with loss.no_sync() if can_defer and index < len(parts) else contextlib.nullcontext():
            out = loss(_detach_live_entries(part, cuts), totals=totals)
            if not out["total"].requires_grad:
                raise ValueError(
                    '"total" has no gradient. Unfreeze the networks, or keep the graph of log_prob.'
                )
            _backward(loss, out["total"])
        outs.append(out.detach())
    reached = [(entry, leaf.grad) for entry, leaf in cuts if leaf.grad is not None]
    if reached:
        torch.autograd.backward([entry for entry, _ in reached], [gradient for _, gradient in reached])
    return objective.merge(outs, process_group)


def _check_sequences(loss: Objective, batch: TensorDictBase, parts: list[TensorDictBase]) -> None:
    """Refuse to cut a recurrent network's sequence. That can happen only in a flat batch."""
    if len(parts) < 2 or batch.ndim > 1:
        return
    view, cuts = BatchView(batch, loss.layout), list(itertools.accumulate(map(len, parts[:-1])))
    with set_recurrent_mode(True):
        flags = [(part, sequence_flag(part, batch)) for part in loss.modules() if part is not loss]
    starts = [sequence_starts(part, batch.get(key), view, view.real()) for part, key in flags if key]
    if not all(each[cuts].all() for each in starts):
        raise ValueError(
            "The networks are recurrent, and a micro-batch would begin in the middle of a sequence. "
            "Give the batch the size [B, T], or make micro_batch_size a multiple of the slices' length."
        )


def _detach_live_entries(part: TensorDictBase, cuts: list[tuple[Tensor, Tensor]]) -> TensorDictBase:
    """Detach the entries that have a graph, and list them in `cuts`. Their graph then runs only once."""
    part = part.copy()
    for key, entry in list(part.items(True, True)):
        if isinstance(entry, Tensor) and entry.requires_grad:
            cuts.append((entry, entry.detach().requires_grad_()))
            part.set(key, cuts[-1][1])
    return part


def _backward(loss: Any, total: Tensor) -> None:
    """Run `total.backward()`, and keep DDP from waiting for the gradient of an unused parameter."""
    replica = uncompiled(loss)
    if isinstance(replica, DistributedDataParallel) and replica.require_backward_grad_sync:
        if replica.find_unused_parameters:
            replica.reducer.prepare_for_backward([total])  # its own search does not look inside a TensorDict
        else:
            total = _VisitWeights.apply(total, *(each for each in replica.parameters() if each.requires_grad))
    total.backward()


class _VisitWeights(torch.autograd.Function):
    """Makes the backward pass visit each weight, and adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, *weights: Tensor) -> Tensor:
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *(None for _ in ctx.needs_input_grad[1:])
