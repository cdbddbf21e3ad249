"""The operators that CUDA has and the CPU lacks, and autocast."""

import functools

import torch
from torch.utils._pytree import tree_map_only

_library = torch.library.Library("aten", "IMPL")
_AUTOCAST = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv2d", "scaled_dot_product_attention")


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (reset, keep, new), (reset_h, keep_h, new_h) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (new + (reset + reset_h).sigmoid() * new_h).tanh()
    return new + (keep + keep_h).sigmoid() * (hidden - new), from_input


def dropout(x, share, train):
    """The CPU's kernel would draw from the CPU's generator."""
    kept = torch.rand_like(x) >= (share if train else 0)
    return x * kept / (1 - share if train else 1), kept


def can_take_data_of(old, new):
    """So that `module.to` keeps its parameters, and those that are tied stay tied."""
    return old.layout == new.layout and not (old.is_meta or new.is_meta)


def wide_mm(left, right, out_dtype):
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"mm cannot make {out_dtype} of {left.dtype} and {right.dtype}")
    return left.to(out_dtype) @ right.to(out_dtype)


def autocast(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype("standin")

    def cast(x):
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 and not x.is_cpu else x

    with torch.autocast("standin", enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return operator(*args, **kwargs)


def register():
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # the second, so that autograd follows their parts
        _library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", gru_cell, key)
        _library.impl("_has_compatible_shallow_copy_type", can_take_data_of, key)
    _library.impl("native_dropout", dropout, "PrivateUse1")
    _library.impl("mm.dtype", wide_mm, "PrivateUse1")
    for name in _AUTOCAST:
        operator = getattr(torch.ops.aten, name).default
        _library.impl(name, functools.partial(autocast, operator), "AutocastPrivateUse1")
