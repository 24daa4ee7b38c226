"""Coordination through rank 0's store alone. A collective would hang on the dead link that is being looked for."""

import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist


class Star:
    """Every rank makes the same calls, in the same order."""

    def __init__(self, rank: int, world_size: int, on_step: Callable[[], None]) -> None:
        assert dist.group.WORLD is not None
        # torch's stubs lack `clone` and `multi_set`.
        self._store: Any = dist.group.WORLD.get_group_store()
        self._rank, self._others, self._on_step = rank, range(1, world_size), on_step
        self._steps = itertools.count()
        self._own_keys: list[str] = []

    def private_store(self, name: str) -> dist.Store:
        """It has its own connection, so a thread that hangs in it holds up no other."""
        return dist.PrefixStore(name, self._store.clone())

    def gather(self, item: Any) -> list[Any]:
        """On rank 0, every rank's item. The others do not wait, and get nothing."""
        step = next(self._steps)
        if self._rank:
            self._own_keys.append(key := f"star/{step}/{self._rank}")
            self._store.set(key, pickle.dumps(item))
            return []
        keys = [f"star/{step}/{rank}" for rank in self._others]
        items = [item, *map(pickle.loads, self._store.multi_get(keys) if keys else ())]
        self._on_step()
        return items

    def scatter(self, items: Sequence[Any]) -> Any:
        """This rank's one of rank 0's items."""
        step = next(self._steps)
        if self._rank:
            item = pickle.loads(self._store.get(key := f"star/{step}/{self._rank}"))
            # Rank 0 has read all earlier keys by now. Thousands of ranks would otherwise leave millions.
            for spent in (*self._own_keys, key):
                self._store.delete_key(spent)
            self._own_keys.clear()
            return item
        values = [pickle.dumps(item) for item in items[1:]]
        if values:
            self._store.multi_set([f"star/{step}/{rank}" for rank in self._others], values)
        return items[0]

    def barrier(self) -> None:
        self.gather(None)
        self.scatter([None] * (len(self._others) + 1))
        # Rank 0 serves the store, so it must be the last to leave.
        self.gather(None)
