"""The optimized paths reproduce each architecture's reference results, or fall back to the reference path."""

from itertools import chain

import pytest
import torch
from transformers import LlamaForCausalLM

from playground.engine.actions import ActionSpace
from playground.protocol.completion import format_completion
from reward_models import prm
from reward_models.base import get_score_head_options
from rl_finetune.log_probs import CompletionBatch
from tests.support.architectures import ARCHITECTURES
from tradeground_llm import onednn_layers, prepacking
from tradeground_llm.architecture import find_text_decoder
from tradeground_llm.backend import ChatPrompt, GenerationConfig
from tradeground_llm.decoding import PackedDecoder
from tradeground_llm.loading import encode_texts, load_model, load_tokenizer
from tradeground_llm.packing import enable_packing
from tradeground_llm.token_scoring import TokenScorer
from tradeground_llm.transformers_backend import TransformersBackend

CPU = torch.device("cpu")
UNPACKED_ARCHITECTURES = {"lfm2", "phimoe", "phi3_longrope"}
MAX_NEW_TOKENS = 48


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def model_directory(save_tiny_model, architecture):
    return save_tiny_model(**ARCHITECTURES[architecture])


def test_decoding_equals_generate(architecture, model_directory):
    backend = TransformersBackend(
        model_directory, GenerationConfig(max_new_tokens=MAX_NEW_TOKENS, dtype="float32", device="cpu")
    )
    completions = backend.generate([ChatPrompt([{"role": "user", "content": "price " * count}]) for count in (1, 30)])
    reference = load_model(model_directory, CPU, torch.float32)
    for completion in completions:
        tokens = torch.tensor([completion.prompt])
        mask = torch.ones_like(tokens)
        expected = reference.generate(tokens, attention_mask=mask, do_sample=False, max_new_tokens=MAX_NEW_TOKENS)
        assert completion.prompt + completion.tokens == expected[0].tolist()
    assert isinstance(backend.decoder, PackedDecoder) == (architecture not in UNPACKED_ARCHITECTURES)


def test_rl_scoring_returns_the_decoder_output_at_each_prompt_end(model_directory):
    model = load_model(model_directory, CPU, torch.float32)
    prompts = [list(range(5, 15)), [5, 6, 7, 30]]
    _, decoder = find_text_decoder(model)
    expected = torch.stack([decoder(input_ids=torch.tensor([prompt]))[0][0, -1] for prompt in prompts])
    is_packed = enable_packing(model)
    batch = CompletionBatch([(prompt, [[20, 21], [22]]) for prompt in prompts], CPU, is_packed)
    scores = batch.compute_log_probs(model, TokenScorer(model, is_packed), with_hidden_states=True)
    torch.testing.assert_close(scores.hidden_states, expected, atol=1e-3, rtol=0)


def assert_prm_scores_equal_separate_passes(directory):
    model = load_model(directory, CPU, torch.float32, task=prm.PEFT_TASK, **get_score_head_options(CPU))
    tokenizer = load_tokenizer(directory)
    completions = [format_completion("Up.", "Hold"), format_completion("The signal is down.", "Hold")]
    observations = ["position: 0%\n", "position: 50%\n" + "price: 100\n" * 30]
    states = [(observations[0], completions), (observations[1], completions[:1])]
    results = list(prm.evaluate_states(model, tokenizer, ActionSpace(["A"]), states))
    results_without_completions = list(
        prm.evaluate_states(model, tokenizer, ActionSpace(["A"]), states, with_completions=False)
    )
    for (text, state_completions), (step_logits, trades), (_, bare_trades) in zip(
        states, results, results_without_completions, strict=True
    ):
        rows = [[*chain(*encode_texts(tokenizer, [text, "\n" + completion]))] for completion in state_completions]
        expected = [0.2 * model(input_ids=torch.tensor([row])).logits[0, -1, 0].item() for row in rows]
        assert [logits[-1] for logits in step_logits] == pytest.approx(expected, abs=1e-3)
        assert trades.hidden_state == pytest.approx(bare_trades.hidden_state, abs=1e-3)


def test_prm_scores_equal_separate_passes(model_directory):
    assert_prm_scores_equal_separate_passes(model_directory)


@pytest.mark.parametrize("name", ["gemma3", "gemma3n", "gemma4"])
def test_prm_scores_equal_separate_passes_within_the_sliding_window(save_tiny_model, name):
    assert_prm_scores_equal_separate_passes(save_tiny_model(**ARCHITECTURES[name] | {"sliding_window": 512}))


def test_packing_is_disabled_when_a_layer_mixes_tokens_outside_attention(tiny_model, capsys):
    model = LlamaForCausalLM.from_pretrained(tiny_model)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    tokens = torch.arange(10)[None]
    expected = model.train()(tokens).logits
    assert not enable_packing(model)
    assert "relative error" in capsys.readouterr().err
    assert model.training
    torch.testing.assert_close(model(tokens).logits, expected)


@pytest.fixture
def fresh_mkldnn_check():
    onednn_layers.check_mkldnn_operators.cache_clear()
    yield
    onednn_layers.check_mkldnn_operators.cache_clear()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without mkldnn")
def test_mkldnn_check_passes_and_preserves_rng_state(fresh_mkldnn_check):
    state = torch.get_rng_state()
    assert onednn_layers.check_mkldnn_operators(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_linear_layers_are_kept_when_an_mkldnn_operator_changes(tiny_model, monkeypatch, fresh_mkldnn_check):
    monkeypatch.setattr(prepacking, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", lambda weight: weight, raising=False)
    model = load_model(tiny_model, CPU, torch.bfloat16)
    prepacking.prepack_model_if_supported(model)
    assert type(model.lm_head) is torch.nn.Linear
