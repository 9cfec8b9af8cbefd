"""Processes that train one model together, through `torch.distributed`.

Every worker runs the same code on the same data and holds the whole model. All draw the same
batches, each computes its share of a batch, and the mean of their gradients makes the step. So the
batch size and the learning rate mean the same for any number of workers. Only the first one writes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class LostWorkerError(Exception):
    """An exchange failed, because another worker has stopped."""


@dataclass(frozen=True)
class Workers:
    """One worker's view of the group. All must call the methods that communicate in one order."""

    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, batch: np.ndarray) -> np.ndarray:
        """This worker's rows of a batch. With fewer than two rows a worker, each takes them all."""
        is_tiny = len(batch) < 2 * self.count
        return batch if is_tiny else np.array_split(batch, self.count)[self.rank]

    def takes(self, count: int) -> np.ndarray:
        """[count]: marks every n-th row as this worker's, or all rows if there are as few."""
        return (np.arange(count) % self.count == self.rank) | (count < 2 * self.count)

    def own_generator(self, rng: np.random.Generator) -> np.random.Generator:
        """A generator for this worker's own draws, so that `rng` stays the same in all workers."""
        return rng if self.count == 1 else rng.spawn(self.count)[self.rank]

    def gather(self, value: _Result) -> list[_Result]:
        """Every worker's `value`, in the order of the workers. The values are pickled."""
        values = [value] * self.count
        if self.count > 1:
            with _exchange():
                distributed.all_gather_object(values, value)
        return values

    def map(self, function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """The workers take the items in turn, and each gets all the results."""
        results = self.gather([function(item) for item in items[self.rank :: self.count]])
        return [results[n % self.count][n // self.count] for n in range(len(items))]

    def from_first(self, make: Callable[[], _Result]) -> _Result:
        """Call `make` in the first worker only, and give its result to all."""
        return self.map(lambda _: make(), [None])[0]

    def concatenate(self, array: np.ndarray) -> np.ndarray:
        """Every worker's rows, in the order of the workers. Nothing is pickled."""
        if self.count == 1:
            return array
        return self._concatenated(torch.from_numpy(array), self.gather(len(array))).numpy()

    def copy_first(self, model: nn.Module) -> None:
        """Give all workers the first one's weights. Batch statistics and rounding may differ."""
        with _exchange():
            for tensor in model.state_dict().values() if self.count > 1 else ():
                distributed.broadcast(tensor, 0)

    def average(self, loss: Tensor, dense: list[nn.Parameter], tables: list[nn.Parameter]) -> float:
        """Replace the gradients by their means over the workers, and return the mean loss.

        A table's gradient is sparse, so the exchange does not grow with the catalog. A weight that
        no worker has used keeps no gradient, so that the optimizer leaves it alone.
        """
        if self.count == 1:
            return loss.item()
        sparse = [None if x.grad is None else x.grad.coalesce() for x in tables]
        # A row for each worker: which dense weights have a gradient, and each table's row count.
        header = torch.zeros(self.count, len(dense) + len(tables))
        header[self.rank] = torch.tensor(
            [x.grad is not None for x in dense] + [0 if x is None else x._nnz() for x in sparse]
        )
        pieces = [header.to(loss.device), loss.detach()]
        pieces += [torch.zeros_like(x) if x.grad is None else x.grad for x in dense]
        flat = torch.cat([piece.reshape(-1) for piece in pieces])
        with _exchange():
            distributed.all_reduce(flat)
        flat[header.numel() :] /= self.count
        summed = flat.split([piece.numel() for piece in pieces])
        header, loss, *gradients = map(Tensor.view_as, summed, pieces)

        has_gradient = header[:, : len(dense)].any(dim=0).tolist()
        for weight, gradient, is_used in zip(dense, gradients, has_gradient, strict=True):
            weight.grad = gradient if is_used else None
        self._average_tables(tables, sparse, header[:, len(dense) :].long().tolist())
        return loss.item()

    def _average_tables(
        self, tables: list[nn.Parameter], own: list[Tensor | None], rows: list[list[int]]
    ) -> None:
        """`rows` [workers][tables] counts the rows of each sparse gradient. A gradient is sent as
        [rows, 1 + width], with the bits of each row's index in the first column.
        """
        pieces = [
            torch.cat([x.indices().T.int().view(torch.float32), x.values() / self.count], dim=1)
            for x in own
            if x is not None
        ]
        widths = [1 + table.shape[1] for table in tables]
        sizes = np.array(rows) * widths
        packed = torch.cat([tables[0].new_empty(0), *(piece.view(-1) for piece in pieces)])
        gathered = self._concatenated(packed, sizes.sum(axis=1).tolist())
        received = gathered.split(sizes.ravel().tolist())
        for number, (table, width) in enumerate(zip(tables, widths, strict=True)):
            if sizes[:, number].any():
                joined = torch.cat(received[number :: len(tables)]).view(-1, width)
                indices = joined.view(torch.int32)[:, 0].long().view(1, -1)
                # `contiguous` would keep a single row's stride, which sparse kernels misread.
                values = joined[:, 1:].clone(memory_format=torch.contiguous_format)
                table.grad = torch.sparse_coo_tensor(
                    indices, values, table.shape, check_invariants=False
                )

    def _concatenated(self, own: Tensor, sizes: list[int]) -> Tensor:
        whole = own.new_empty(sum(sizes), *own.shape[1:])
        parts = whole.split(sizes)
        parts[self.rank].copy_(own)
        with _exchange():
            filled = [(part, rank) for rank, part in enumerate(parts) if len(part)]
            for sending in [distributed.broadcast(*each, async_op=True) for each in filled]:
                sending.wait()
        return whole


ALONE = Workers()


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # Gloo has no narrower class for a closed connection
        raise LostWorkerError from error
