import pytest
from torchrl.modules import set_recurrent_mode

import objectives as o
from tests.actors import build
from tests.tools import same


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("kind", ["composite", "agents_masked", "recurrent"])
def test_td_error_is_each_samples_distance_from_the_value(kind, live):
    setup = build(kind)
    with set_recurrent_mode(True):
        valued = setup.critic(setup.batch.clone()) if live else setup.batch
    group = valued.get("agents", valued)
    error = (group["value_target"] - group["state_value"]).abs().squeeze(-1)
    if kind == "agents_masked":
        error = (error * group["alive"]).sum(-1) / group["alive"].sum(-1).clamp_min(1)
    module = o.TDError(setup.critic if live else None, layout=setup.layout)
    same(module(setup.batch)["td_error"], error)
    assert ("state_value" in module.in_keys) != live
