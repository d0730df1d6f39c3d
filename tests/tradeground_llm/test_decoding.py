from dataclasses import replace

import pytest

from tradeground_llm import packing
from tradeground_llm.backend import ChatPrompt, GenerationConfig, TextFormat
from tradeground_llm.decoding import PackedDecoder, PaddedDecoder
from tradeground_llm.transformers_backend import TransformersBackend

PROMPTS = [ChatPrompt([{"role": "user", "content": "price " * count}], seed=count) for count in (1, 7, 30)]


def create_backend(model_directory, temperature=0):
    generation_config = GenerationConfig(max_new_tokens=48, dtype="float32", device="cpu", temperature=temperature)
    return TransformersBackend(model_directory, generation_config)


@pytest.mark.parametrize("pattern", [None, "[a-z ]{5,20}"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_fallback_decoder_equals_packed_decoder(tiny_model, monkeypatch, temperature, pattern):
    prompts = [replace(prompt, pattern=pattern) for prompt in PROMPTS]
    packed_backend = create_backend(tiny_model, temperature)
    expected = packed_backend.generate(prompts)
    assert isinstance(packed_backend.decoder, PackedDecoder)

    def raise_type_error(*arguments):
        raise TypeError("unexpected keyword argument 'layout'")

    monkeypatch.setattr(packing, "compute_packed_logits", raise_type_error)
    padded_backend = create_backend(tiny_model, temperature)
    assert padded_backend.generate(prompts) == expected
    assert isinstance(padded_backend.decoder, PaddedDecoder)


def test_generation_stops_at_the_stop_string_of_the_text_format(tiny_model):
    backend = create_backend(tiny_model, temperature=1)
    (unstopped,) = backend.generate(PROMPTS[:1])
    stop_string = next(character for character in backend.decode_completion(unstopped) if character.isascii())
    text_format = TextFormat("<notes>", "</notes>", stop_string, lambda text: stop_string in text, lambda text: "")
    (stopped,) = backend.generate([replace(PROMPTS[0], text_format=text_format)])
    assert stopped.is_finished
    assert stopped.tokens == unstopped.tokens[: len(stopped.tokens)]
    assert stop_string in backend.tokenizer.decode(stopped.tokens[-1])
    assert stop_string not in backend.tokenizer.decode(stopped.tokens[:-1])
