import pytest

import tradeground
from tradeground_llm.backend import ChatPrompt, Completion, collect_completions
from tradeground_llm.deduplication import DeduplicatingBackend
from tradeground_llm.transformers_backend import TransformersBackend


class EchoBackend:
    def __init__(self):
        self.texts = []

    def complete_prompts(self, prompts):
        for index, prompt in reversed(list(enumerate(prompts))):
            self.texts.append(prompt.messages[0]["content"])
            yield {index: Completion(self.texts[-1], cost=1.0)}


def build_prompts(texts, pattern=None):
    return [ChatPrompt([{"role": "user", "content": text}], seed, pattern) for seed, text in enumerate(texts)]


def test_each_distinct_prompt_is_generated_and_paid_once():
    echo_backend = EchoBackend()
    backend = DeduplicatingBackend(echo_backend)
    completions = [
        *collect_completions(backend, build_prompts("aba")),
        *collect_completions(backend, build_prompts("cb")),
        *collect_completions(backend, build_prompts("a", pattern="a")),
    ]
    assert "".join(completion.text for completion in completions) == "abacba"
    assert [completion.cost for completion in completions] == [1, 1, 0, 1, 0, 1]
    assert sorted(echo_backend.texts) == ["a", "a", "b", "c"]


@pytest.mark.parametrize(("temperature", "expected_count"), [(0, 1), (1, 4)])
def test_run_deduplicates_only_greedy_prompts(tiny_model, tmp_path, monkeypatch, temperature, expected_count):
    batch_sizes = []
    generate = TransformersBackend.generate

    def record_batch(self, prompts):
        batch_sizes.append(len(prompts))
        return generate(self, prompts)

    monkeypatch.setattr(TransformersBackend, "generate", record_batch)
    renderer_path = tmp_path / "constant.py"
    renderer_path.write_text("def render_observation(state):\n    return 'no news'\n")
    options = {"episodes": 4, "renderer": renderer_path, "temperature": temperature, "max_new_tokens": 48}
    run = tradeground.run("sim:easy,bars=4", f"llm:{tiny_model}", tmp_path / "run", **options)
    assert batch_sizes == [expected_count]
    assert run.result["steps"] == 4
