"""Generate the completion of each distinct prompt once, for a back end that ignores the seed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tradeground_llm.backend import ChatPrompt, Completion, CompletionBackend
from tradeground_llm.completion_cache import hash_prompt


class DeduplicatingBackend:
    """A prompt with few lines recurs over a long period. Its repeats get the first completion, at no time or cost."""

    def __init__(self, backend: CompletionBackend) -> None:
        self.backend = backend
        self._completions: dict[str, Completion] = {}

    def complete_prompts(self, prompts: Sequence[ChatPrompt]) -> Iterator[dict[int, Completion]]:
        known_completions = {}
        indices_by_key: defaultdict[str, list[int]] = defaultdict(list)
        for index, prompt in enumerate(prompts):
            key = hash_prompt(replace(prompt, seed=0))
            if key in self._completions:
                known_completions[index] = self._completions[key]
            else:
                indices_by_key[key].append(index)
        yield known_completions
        if not indices_by_key:
            return

        keys = list(indices_by_key)
        for group in self.backend.complete_prompts([prompts[indices[0]] for indices in indices_by_key.values()]):
            completions: dict[int, Completion] = {}
            for key_index, completion in group.items():
                key = keys[key_index]
                self._completions[key] = replace(completion, seconds=0.0, cost=0.0)
                first_index, *repeat_indices = indices_by_key[key]
                completions |= {first_index: completion} | dict.fromkeys(repeat_indices, self._completions[key])
            yield completions
