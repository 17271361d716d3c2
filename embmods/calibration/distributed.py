"""Merging the counts of all ranks.

DistributedDataParallel overwrites every rank's buffers with those of rank 0. So rank 0's buffers
stand for its own counts and for all that is already shared (earlier syncs, a checkpoint, tables
copied in), and the other ranks add what they have counted since, which they keep outside buffers.
They also sign their buffers with their rank, so that rank 0 notices if it is ever handed theirs.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from embmods.calibration.tally import Tally

_this_process = ""


def _name_this_process() -> None:
    global _this_process
    _this_process = os.urandom(16).hex()


_name_this_process()
os.register_at_fork(after_in_child=_name_this_process)


class UnsharedCounts:
    """What this process has counted since the last sync."""

    def __init__(self, like: Tally) -> None:
        self._tally = _zeros_like(like)
        self._process = _this_process
        self._synced_ranks: set[int] | None = None

    def tally(self) -> Tally:
        # Ranks that got the module from one parent, by pickle or fork, share the parent's counts.
        if self._process != _this_process:
            self._tally = _zeros_like(self._tally)
            self._process = _this_process
            self._synced_ranks = None
        return self._tally

    def clear(self) -> None:
        """In place, since a captured CUDA graph goes on counting into the same memory."""
        for sums in self.tally():
            sums.zero_()
        self._synced_ranks = None

    @torch.inference_mode(False)
    def move_to(self, device: torch.device) -> None:
        self._tally = Tally(*(sums.to(device) for sums in self._tally))

    def merge_into(
        self, visible: Tally, signature: Tensor, group: "dist.ProcessGroup | None"
    ) -> None:
        """Leave the counts of all ranks of ``group`` in ``visible``. A collective call."""
        if not _is_distributed() or dist.get_rank(group) < 0:
            return
        unshared = self.tally()
        ranks = set(dist.get_process_group_ranks(group))
        if self._synced_ranks not in (None, ranks):
            raise ValueError(
                f"group has the ranks {sorted(ranks)}, expected {self._synced_ranks} as in the "
                "last sync: counts shared in one group cannot be told apart again"
            )
        is_first = dist.get_rank(group) == 0
        is_overwritten = (signature != 0) & (signature != dist.get_rank()) & is_first
        mine = [*(visible if is_first else unshared), is_overwritten]
        total = torch.cat([sums.flatten().double() for sums in mine])
        dist.all_reduce(total, group=group)
        *parts, is_overwritten = total.split([sums.numel() for sums in mine])
        if is_overwritten:
            raise RuntimeError(
                "another rank's buffers have overwritten the first rank's counts, as under "
                "DistributedDataParallel's join(): pass it broadcast_buffers=False"
            )
        for sums, part in zip(visible, parts, strict=True):
            sums.copy_(part.view_as(sums))
        signature.zero_()
        self.clear()
        self._synced_ranks = ranks


def sign(signature: Tensor) -> None:
    if _is_distributed() and dist.get_rank() > 0:
        signature.fill_(dist.get_rank())


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


# Counting must be able to go on after a sync or a reset under inference mode.
@torch.inference_mode(False)
def _zeros_like(tally: Tally) -> Tally:
    return Tally(*(torch.zeros_like(sums) for sums in tally))
