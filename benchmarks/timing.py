"""Time our implementation and a peer's in alternation, so that both run under the same machine load."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TimingResult:
    """The median wall time and the last output of each implementation."""

    our_seconds: float
    peer_seconds: float
    our_output: Any
    peer_output: Any

    def build_report(
        self, peer_name: str, unit: str, our_item_count: float, peer_item_count: float | None = None
    ) -> dict[str, Any]:
        """Return both throughputs and their ratio. `peer_item_count` defaults to `our_item_count`."""
        our_rate = our_item_count / self.our_seconds
        peer_rate = (peer_item_count or our_item_count) / self.peer_seconds
        return {
            "peer": peer_name,
            "ratio": round(our_rate / peer_rate, 2),
            "unit": unit,
            "our_rate": round(our_rate, 2),
            "peer_rate": round(peer_rate, 2),
        }


def time_against_peer(run_ours: Callable[[], Any], run_peer: Callable[[], Any], round_count: int) -> TimingResult:
    return time_indexed_rounds(lambda _: run_ours(), lambda _: run_peer(), round_count)


def time_indexed_rounds(
    run_ours: Callable[[int], Any], run_peer: Callable[[int], Any], round_count: int
) -> TimingResult:
    """Call `run_ours` and then `run_peer` with each round's index."""
    seconds: dict[str, list[float]] = {"ours": [], "peer": []}
    outputs = {}
    for round_index in range(round_count):
        for side, run_side in (("ours", run_ours), ("peer", run_peer)):
            start_time = time.perf_counter()
            outputs[side] = run_side(round_index)
            seconds[side].append(time.perf_counter() - start_time)
            print(f"round {round_index + 1}, {side}: {seconds[side][-1]:.3f} s", file=sys.stderr)
    return TimingResult(
        statistics.median(seconds["ours"]), statistics.median(seconds["peer"]), outputs["ours"], outputs["peer"]
    )


def require_agreement(outputs_agree: bool, description: str) -> None:
    """Exit unless the outputs named by `description` agree."""
    if not outputs_agree:
        sys.exit(f"The outputs disagree, so the timings are not comparable: {description}")


def get_peak_memory_bytes() -> int:
    """Return the peak resident set size of this process. macOS reports it in bytes, and Linux in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def compare_with_fastest_peer(our_rate: float, peer_rates: Mapping[str, float], unit: str) -> dict[str, Any]:
    fastest_peer = max(peer_rates, key=peer_rates.__getitem__)
    return {
        "peer": fastest_peer,
        "ratio": round(our_rate / peer_rates[fastest_peer], 2),
        "unit": unit,
        "our_rate": round(our_rate, 4),
        "peer_rates": {name: round(rate, 4) for name, rate in peer_rates.items()},
    }
