"""`trace` on a device."""

import pytest
import torch

from objectives import trace
from tests.device.tools import never_waiting
from tests.tracing.training import Training, compare, replace_term, set_rate


@pytest.mark.parametrize(("fused", "change"), [(True, set_rate), (None, set_rate), (True, replace_term)])
def test_a_trace_with_a_short_last_minibatch_follows_a_change(device, fused, change):
    replayed, warned = compare(lambda: Training(device, fused=fused), change, rtol=1e-3, atol=1e-4)
    assert replayed >= 5 and not warned


def test_a_traced_update_never_waits(device):
    training = Training(device, fused=True)
    update, minibatches = trace(training.step), training.minibatches()
    for _ in range(2):
        update(minibatches)
    with never_waiting(device):
        outputs = update(minibatches)
    assert torch.stack(outputs)["total"].isfinite().all()
