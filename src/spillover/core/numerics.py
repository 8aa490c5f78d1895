"""Arithmetic that means the same on every device, whatever the caller has set."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

_CUDNN = torch.backends.cudnn
_SWITCHES = [(backend, each) for backend in ("cuda", "mkldnn") for each in ("conv", "rnn", "matmul")]
_PARENTS = [("cuda", "all"), ("mkldnn", "all")]
# The public property of oneDNN's parent switch writes to the root, so it could not put that one back.
_read, _write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


@contextmanager
def true_fp32() -> Iterator[None]:
    """No autocast, no TF32 or bf16 inside fp32 products, and fp32 for new tensors."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(_exact_products())
        yield


@contextmanager
def _exact_products() -> Iterator[None]:
    """Torch has older and newer switches, and refuses to read the older ones while the two disagree.

    `torch.export` reads them, so both are set here.
    """
    newer = [(switch, _read(*switch)) for switch in (*_PARENTS, *_SWITCHES)]
    _set_switches("ieee")
    older_products = torch.get_float32_matmul_precision()
    try:
        older_convolutions = _CUDNN.allow_tf32
    except RuntimeError:
        older_convolutions = True  # That is what disagrees with "ieee".
    torch.set_float32_matmul_precision("highest")
    _CUDNN.allow_tf32 = False
    _set_switches("ieee")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older_products)
        _CUDNN.allow_tf32 = older_convolutions
        # A switch that followed its parent must go on following it.
        for switch, value in newer:
            _write(*switch, "none")
            if _read(*switch) != value:
                _write(*switch, value)


def _set_switches(value: str) -> None:
    for switch in _SWITCHES:
        _write(*switch, value)


def lacks_kernel(device: torch.device, operator: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return device.type == "mps" and not has_kernel(f"aten::{operator}", "MPS")


def where_supported(operator: str, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Run `function`, which needs the ATen `operator`, on the CPU if the tensors' device lacks that."""
    device = tensors[0].device
    if lacks_kernel(device, operator):
        return function(*(tensor.cpu() for tensor in tensors)).to(device)
    return function(*tensors)
