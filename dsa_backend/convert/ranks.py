"""The processes that `accelerate launch` starts, each with a whole model; or just this one."""

import datetime
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

# The others wait while the first copies the weights.
_TIMEOUT = datetime.timedelta(hours=2)


def state() -> Any:
    return PartialState(cpu=not torch.cuda.is_available(), timeout=_TIMEOUT)


def total(values: Tensor) -> Tensor:
    """Sum over the ranks, in place."""
    if state().num_processes > 1:
        dist.all_reduce(values)
    return values


def mean(values: Tensor) -> Tensor:
    return total(values).div_(state().num_processes)
