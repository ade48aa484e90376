"""The open nodes of a batched depth-first search."""

import math

from ....bounds.batched.dual import NodeBatch

MAX_STACK_BYTES = 2**31


class NodeStack[Batch: NodeBatch]:
    """Last in, first out, so that memory grows with the tree's depth and not with its size."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.pushed_count = 0

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    @property
    def is_full(self) -> bool:
        arrays = (array for batch in self.batches for array in batch.get_arrays())
        return sum(array.nbytes for array in arrays) > MAX_STACK_BYTES

    @property
    def least_bound(self) -> float:
        return min((float(batch.bound.min()) for batch in self.batches), default=math.inf)

    def push(self, batch: Batch) -> None:
        if len(batch):
            self.batches.append(batch)
            self.pushed_count += len(batch)

    def pop(self, count: int) -> Batch:
        """Remove and return up to `count` nodes. The stack must not be empty."""
        taken = []
        while self.batches and count:
            batch = self.batches.pop()
            if len(batch) > count:
                self.batches.append(batch.select(slice(None, -count)))
                batch = batch.select(slice(-count, None))
            taken.append(batch)
            count -= len(batch)
        return taken[0].concatenate(*taken[1:])
