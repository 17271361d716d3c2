"""One measured row, and the targets that it is judged by."""

from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.timing import Timing

SHORT_CALL_SECONDS = 20e-6


@dataclass(frozen=True)
class Row:
    case: str
    pass_name: str
    mode: str
    threads: int
    left_out: dict[str, str]  # contender: why
    times: dict[str, Timing] = field(default_factory=dict)  # empty if embmods itself failed
    written: int = 0  # bytes, in the mean call
    narrow_table: int = 0  # see Workload.narrow_table_bytes
    peak_bytes: dict[str, int] = field(default_factory=dict)  # embmods, then the fastest peer
    compile_overhead: float = 0.0  # seconds taken off each compiled contender's time

    @property
    def label(self) -> str:
        return f"{self.case}, {self.pass_name}, {self.mode}, {self.threads}t"

    @property
    def peers(self) -> list[str]:
        """The fastest first."""
        return sorted(self.times.keys() - {"embmods", "copy"}, key=self.times.__getitem__)

    @property
    def speedup(self) -> float:
        return self.times[self.peers[0]].median / self.times["embmods"].median

    @property
    def over_copy(self) -> float:
        return self.times["embmods"].median / self.times["copy"].median


def largest_cache_bytes() -> float:
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((1024 * int(f.read_text().strip("K\n")) for f in files), default=float("inf"))


@dataclass(frozen=True)
class Targets:
    cuda: bool = False
    other_allocator: bool = False

    @property
    def mean(self) -> float | None:
        return None if self.cuda else 2 if self.other_allocator else 4

    def verdict(self, row: Row) -> str:
        """Starts with "ok" and names the rule that is met, or else says what went wrong."""
        if "embmods" in row.left_out:
            return "FAILED"
        if not row.peers:
            return "no peer"
        if row.speedup >= 2:
            return "ok"
        if self.other_allocator:
            return "ok: no slower" if row.speedup >= 1 else "MISS"
        if row.over_copy <= (1 / 0.9 if self.cuda else 1.25):
            return "ok: copy"
        if row.speedup >= 1 and not self.cuda:
            if row.times[row.peers[0]].median < SHORT_CALL_SECONDS:
                return "ok: short"
            if row.narrow_table > largest_cache_bytes():
                return "ok: narrow"
        return "MISS"
