"""Collectives that torch 2.13 renamed. The old names warn there, and the new ones do not exist before it."""

from typing import Any

import torch.distributed as dist

all_gather_single: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
