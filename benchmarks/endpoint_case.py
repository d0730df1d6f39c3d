"""Batched decisions from a server with a fixed latency, against the ideal throughput at the same concurrency."""

import time
from typing import Any

from benchmarks.timing import require_agreement, time_against_peer
from tests.support.loopback_llm import LoopbackLlmServer
from tradeground_llm.backend import ChatPrompt, GenerationConfig, collect_completions
from tradeground_llm.endpoint_backend import EndpointBackend
from tradeground_llm.endpoint_config import EndpointConfig

STEP_COUNT = 4
EPISODE_COUNT = 64
CONCURRENCY = 16
DELAY_SECONDS = 0.25


def run_benchmark() -> dict[str, Any]:
    texts = [f"Window {episode}. Returns: " + "+0.12% -0.34% " * 40 for episode in range(EPISODE_COUNT)]
    prompts = [ChatPrompt([{"role": "user", "content": text}]) for text in texts]
    with LoopbackLlmServer(lambda request: request.prompt, DELAY_SECONDS) as server:
        backend = EndpointBackend(
            "echo", GenerationConfig(), EndpointConfig(base_url=server.url, concurrency=CONCURRENCY)
        )

        def run_ours() -> list[str]:
            return [completion.text for _ in range(STEP_COUNT) for completion in collect_completions(backend, prompts)]

        def run_ideal() -> list[str]:
            time.sleep(STEP_COUNT * EPISODE_COUNT / CONCURRENCY * DELAY_SECONDS)
            return texts * STEP_COUNT

        result = time_against_peer(run_ours, run_ideal, round_count=3)
    require_agreement(result.our_output == result.peer_output, "the completions")
    require_agreement(server.max_concurrent_requests == CONCURRENCY, "the number of concurrent requests")
    return result.build_report(f"the ideal for {CONCURRENCY} calls at once", "replies/s", STEP_COUNT * EPISODE_COUNT)
