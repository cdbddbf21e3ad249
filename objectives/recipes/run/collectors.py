"""The options that the recipes give to TorchRL's collectors."""

# The done flags say where trajectories end; ids would make the host wait for the device at each step.
LEAN = {"track_traj_ids": False, "use_buffers": False, "auto_register_policy_transforms": False}
