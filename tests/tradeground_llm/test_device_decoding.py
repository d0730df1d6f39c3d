"""The CUDA path of decoding, emulated on a CPU and, if there is a GPU, on it."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.architectures import ARCHITECTURES
from tests.support.cuda_emulation import emulate_cuda_device
from tradeground_base.errors import UserError
from tradeground_llm import decoding
from tradeground_llm.backend import ChatPrompt, GenerationConfig
from tradeground_llm.decoding import PackedDecoder, check_flash_runner
from tradeground_llm.flash_runner import FlashRunner
from tradeground_llm.forward_runner import ForwardRunner
from tradeground_llm.fused_layers import fuse_layers
from tradeground_llm.loading import load_model
from tradeground_llm.packing import enable_packing
from tradeground_llm.peft_internals import FusedLoraLinear
from tradeground_llm.transformers_backend import TransformersBackend

CPU = torch.device("cpu")
PATTERN = "signal [a-z]{2,9}, so (Buy|Sell) [0-9]{1,2}%"
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def make_prompts(count, pattern=PATTERN):
    """Prompts of different lengths with a common prefix. Each text occurs twice, with different seeds."""
    texts = ["You trade. " * 5 + "price " * (index // 2 * 7 % 23) for index in range(count)]
    return [ChatPrompt([{"role": "user", "content": text}], seed, pattern) for seed, text in enumerate(texts)]


def create_backend(model_directory, **config):
    defaults = {"max_new_tokens": 48, "dtype": "float32", "device": "cpu", "temperature": 1}
    return TransformersBackend(model_directory, GenerationConfig.parse_values(defaults | config))


def use_flash_runner(backend):
    assert enable_packing(backend.model)
    fuse_layers(backend.model)
    backend.decoder = PackedDecoder(backend.model, backend.generation_config.batch_size, FlashRunner)
    return backend


def add_random_adapter(model_directory, device, dtype):
    torch.manual_seed(0)
    lora_config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(load_model(model_directory, device, dtype), lora_config)


@torch.no_grad()
def negate_adapter(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.neg_()


@pytest.mark.parametrize(("architecture", "temperature"), [("llama", 0), ("llama", 1), ("olmo3", 1)])
def test_replayed_graphs_equal_masked_attention(save_tiny_model, monkeypatch, architecture, temperature):
    directory = save_tiny_model(**ARCHITECTURES[architecture])
    prompts = make_prompts(6)
    reference = create_backend(directory, temperature=temperature)
    expected = reference.generate(prompts)
    drafts = [reference.decode_completion(completion) for completion in expected[:3]]
    backend = use_flash_runner(create_backend(directory, temperature=temperature, batch_size=4))
    with emulate_cuda_device(monkeypatch) as device:
        assert backend.generate([replace(prompt, draft_completions=drafts) for prompt in prompts]) == expected
    assert device.replay_count > 4 * device.capture_count
    assert (backend.decoder.runner.shared_length > 0) == (architecture == "llama")


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("prompt_count", [1, 12])
def test_each_pass_synchronizes_once(tiny_model, monkeypatch, prompt_count, temperature):
    backend = use_flash_runner(create_backend(tiny_model, temperature=temperature))
    with emulate_cuda_device(monkeypatch) as device:
        backend.generate(make_prompts(prompt_count))
    assert device.synchronization_count == device.replay_count > 1


def test_graphs_use_updated_adapter_weights(tiny_model, monkeypatch):
    monkeypatch.setattr(decoding, "prepack_model_if_supported", lambda model: None)  # as on a GPU
    trained_model = add_random_adapter(tiny_model, CPU, torch.float32)
    prompts = make_prompts(2)
    reference = create_backend(tiny_model)
    backend = create_backend(tiny_model)
    backend.sync_weights(trained_model)
    use_flash_runner(backend)
    assert any(isinstance(module, FusedLoraLinear) for module in backend.model.modules())
    results = []
    runners = set()
    for _ in range(2):
        negate_adapter(trained_model)
        reference.sync_weights(trained_model)
        backend.sync_weights(trained_model)
        with emulate_cuda_device(monkeypatch):
            results.append(backend.generate(prompts))
        runners.add(backend.decoder.runner)
        assert results[-1] == reference.generate(prompts)
    assert results[0] != results[1]
    assert len(runners) == 1


def test_flash_check_accepts_a_correct_kernel_only(tiny_model, monkeypatch, capsys):
    model = load_model(tiny_model, CPU, torch.float32)
    enable_packing(model)
    with emulate_cuda_device(monkeypatch):
        assert check_flash_runner(model)
    assert not check_flash_runner(model)  # torch has no such kernel for a CPU
    assert "Using masked attention" in capsys.readouterr().err


def test_a_row_is_refilled_while_other_sequences_continue(tiny_model, monkeypatch):
    long_prompt, *short_prompts = make_prompts(6, "[0-9]{2}")
    prompts = [replace(long_prompt, pattern="[0-9]{40}"), *short_prompts]
    pass_rows = []
    compute_logits = ForwardRunner.compute_logits

    def record_rows(runner, inputs):
        pass_rows.append([row_input.row for row_input in inputs])
        return compute_logits(runner, inputs)

    monkeypatch.setattr(ForwardRunner, "compute_logits", record_rows)
    expected = [create_backend(tiny_model).generate(prompts[:1])[0]]
    long_pass_count = len(pass_rows)
    pass_rows.clear()
    assert create_backend(tiny_model, batch_size=2).generate(prompts)[:1] == expected
    assert len(pass_rows) == long_pass_count
    assert [0, 1] in pass_rows


def test_long_prompts_are_prefilled_in_chunks(tiny_model, monkeypatch):
    prompts = make_prompts(6)
    expected = create_backend(tiny_model).generate(prompts)
    backend = create_backend(tiny_model)
    monkeypatch.setattr(backend.decoder, "_profile", replace(backend.decoder._profile, max_pass_tokens=5))
    assert backend.generate(prompts) == expected


def test_default_batch_size_fits_free_memory(tiny_model, monkeypatch):
    prompts = make_prompts(12)
    backend = create_backend(tiny_model)
    expected = backend.generate(prompts)
    cache = backend.decoder.runner.row_cache
    assert cache.row_count == 16
    row_bytes = sum(tensor[0].nbytes for tensor in [*cache.keys.values(), *cache.values.values()])
    monkeypatch.setattr(decoding, "measure_free_memory", lambda device: 3 * 5 * row_bytes)
    backend = create_backend(tiny_model)
    assert backend.generate(prompts) == expected
    assert backend.decoder.runner.row_cache.row_count == 4


def test_non_finite_logits_under_a_grammar_raise_user_error(tiny_model):
    backend = create_backend(tiny_model)
    assert isinstance(backend.decoder, PackedDecoder)
    backend.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * torch.nan)
    with pytest.raises(UserError, match="not finite"):
        backend.generate(make_prompts(1, "[0-9]{2}"))


@requires_cuda
@pytest.mark.parametrize("temperature", [0, 1])
def test_float32_decoding_on_cuda_equals_the_cpu(tiny_model, temperature):
    prompts = make_prompts(6)
    expected = create_backend(tiny_model, temperature=temperature).generate(prompts)
    assert create_backend(tiny_model, temperature=temperature, device="cuda").generate(prompts) == expected


@requires_cuda
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "olmo3", "gemma3_text", "glm4_moe", "deepseek_v3"])
def test_bfloat16_decoding_on_cuda_selects_likely_tokens(save_tiny_model, architecture):
    directory = save_tiny_model(**ARCHITECTURES[architecture])
    backend = create_backend(directory, temperature=0, device="cuda", dtype="bfloat16", batch_size=4)
    completions = backend.generate(make_prompts(6, None))
    assert (backend.decoder.runner_class is FlashRunner) == (architecture != "deepseek_v3")
    reference = load_model(directory, CPU, torch.float32)
    for completion in completions:
        logits = reference(torch.tensor([completion.prompt + completion.tokens[:-1]])).logits[0]
        greedy_tokens = logits[len(completion.prompt) - 1 :].argmax(-1)
        assert (greedy_tokens == torch.tensor(completion.tokens)).float().mean() > 0.7


@requires_cuda
def test_cuda_graphs_use_updated_adapter_weights(tiny_model):
    trained_model = add_random_adapter(tiny_model, torch.device("cuda"), torch.bfloat16)
    prompts = make_prompts(4)
    backend = create_backend(tiny_model)
    backend.sync_weights(trained_model)
    first_completions = backend.generate(prompts)
    negate_adapter(trained_model)
    backend.sync_weights(trained_model)
    fresh_backend = create_backend(tiny_model)
    fresh_backend.sync_weights(trained_model)
    assert backend.generate(prompts) == fresh_backend.generate(prompts) != first_completions
    assert backend.decoder.runner.graph_recorder.is_enabled
