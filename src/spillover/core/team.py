"""The processes that share a job, as started by torchrun. One process alone is a team too."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as distributed

from spillover.core.errors import SpilloverError, first_line

# A process may wait for another through a whole batch of the costliest attack.
_LONGEST_WAIT = timedelta(days=1)


@dataclass(frozen=True)
class Team:
    """The leader, rank 0, holds the lock and writes every file that is not one batch's own."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share[Value](self, work: Sequence[Value]) -> Sequence[Value]:
        return work[self.rank :: self.size]

    def gather[Value](self, value: Value) -> list[Value]:
        """Every process's value, in order of rank. It returns once all have got here."""
        values = [value] * self.size
        if self.size > 1:
            try:
                distributed.all_gather_object(values, value, self.group)
            except RuntimeError as error:
                raise SpilloverError(
                    "Another process of this job stopped. The same command resumes."
                ) from error
        return values

    def gather_shares[Value](self, results: Sequence[Value]) -> list[Value]:
        """The results for every `share`, back in the work's order."""
        shares = self.gather(results)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def of_leader[Value](self, value: Value) -> Value:
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def wait(self) -> None:
        self.gather(None)


ALONE = Team()


@contextmanager
def joined(is_distributed: bool) -> Iterator[Team]:
    """Only small values on the host are exchanged, so gloo serves GPUs as well."""
    if not is_distributed:
        yield ALONE
        return
    group = None
    try:
        if distributed.is_initialized():
            group = distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)
        else:
            distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    except (RuntimeError, ValueError) as error:
        raise SpilloverError(
            f"The job's processes could not meet ({first_line(error)}). Use torchrun."
        ) from error
    try:
        yield Team(
            distributed.get_rank(), distributed.get_world_size(), int(os.getenv("LOCAL_RANK", 0)), group
        )
    finally:
        distributed.destroy_process_group(group)
