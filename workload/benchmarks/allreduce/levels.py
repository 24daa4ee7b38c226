"""The two halves of an allreduce among one level's ranks. Each is begun, and later waited for.

The tensor of a level has one row for each of its ranks.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from workload.benchmarks.torch_names import all_gather_single, reduce_scatter_single

Wait = Callable[[], object]


class Level(Protocol):
    def staging_rows(self) -> int: ...

    def reduce_scatter(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        """Leaves the sum of all ranks' row r in rank r's row r."""

    def all_gather(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        """Copies rank r's row r to every rank's."""


class Collective:
    """NCCL within a node, where its own collectives make the best of NVLink."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def staging_rows(self) -> int:
        return 0

    def reduce_scatter(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        work: dist.Work = reduce_scatter_single(
            rows[self._group.rank()], rows.view(-1), group=self._group, async_op=True
        )
        return work.wait

    def all_gather(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        work: dist.Work = all_gather_single(rows.view(-1), rows[self._group.rank()], group=self._group, async_op=True)
        return work.wait


class AllToAll:
    """NCCL across nodes. Each row goes straight to its rank, so the hops do not grow with the nodes."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def staging_rows(self) -> int:
        return self._group.size() + 1

    def reduce_scatter(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        work = dist.all_to_all_single(staging[:-1], rows, group=self._group, async_op=True)

        def add_up() -> None:
            work.wait()
            torch.sum(staging[:-1], 0, dtype=rows.dtype, out=rows[self._group.rank()])

        return add_up

    def all_gather(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        # An all-to-all may not send from memory that it receives into.
        own = staging[-1].copy_(rows[self._group.rank()])
        work: dist.Work = dist.all_to_all(list(rows), [own] * len(rows), group=self._group, async_op=True)
        return work.wait


class PointToPoint:
    """gloo. Its reduce-scatter is a whole allreduce, and its other collectives copy and queue on two threads."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._own = group, group.rank()
        self._peers = [(self._own + step) % group.size() for step in range(1, group.size())]

    def staging_rows(self) -> int:
        return len(self._peers)

    def reduce_scatter(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        wait = self._exchange(list(staging), [rows[peer] for peer in self._peers])

        def add_up() -> None:
            wait()
            for row in staging:
                rows[self._own].add_(row)

        return add_up

    def all_gather(self, rows: torch.Tensor, staging: torch.Tensor) -> Wait:
        return self._exchange([rows[peer] for peer in self._peers], [rows[self._own]] * len(self._peers))

    def _exchange(self, incoming: Sequence[torch.Tensor], outgoing: Sequence[torch.Tensor]) -> Wait:
        # A peer sends only once it hears of the receive, and that word must not queue behind this rank's data.
        operations = [
            dist.P2POp(call, tensor, group=self._group, group_peer=peer)
            for call, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for tensor, peer in zip(tensors, self._peers, strict=True)
        ]
        works = dist.batch_isend_irecv(operations)
        return lambda: [work.wait() for work in works]
