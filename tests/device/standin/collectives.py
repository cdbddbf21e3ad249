"""A process group that, like NCCL, takes only tensors on the process's own device."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_map_only


def _on_host(tensor):
    if tensor.device != torch.device("standin", torch.standin.current_device()):
        raise RuntimeError(f"No backend type associated with device {tensor.device}")
    return torch.ops.standin.on_host(tensor.detach())


def _through_gloo(name):
    def collective(self, result, *args, opts=None):
        args = tree_map_only(torch.Tensor, _on_host, (result, *args))
        getattr(self._gloo, name)(*args, *([] if opts is None else [opts])).wait()
        done = torch.futures.Future()
        done.set_result(result)
        return _create_work_from_future(done)

    return collective


class DeviceOnly(dist.ProcessGroup):
    _device_types = property(lambda _: [torch.device("standin")])
    allreduce, allgather, broadcast = map(_through_gloo, ("allreduce", "allgather", "broadcast"))

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def all_gather_single(self, result, mine, opts=None):
        return self.allgather([list(result.view(self.size(), *mine.shape))], [mine])

    def getBackendName(self):
        return "standin_ccl"
