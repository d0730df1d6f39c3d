"""The numba kernels of float32 inference compute what torch does. They are portable, so the tests run on any CPU."""

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from tradeground_base.hardware import limit_threads
from tradeground_base.openmp import has_openmp_pool
from tradeground_base.simd import FLOAT32_WIDTH, compute_exp, load_vector, store_vector
from tradeground_llm import simd_layers
from tradeground_llm.backend import ChatPrompt, GenerationConfig
from tradeground_llm.forward_runner import ForwardRunner, RowInput
from tradeground_llm.kv_cache import record_attention_specs
from tradeground_llm.loading import load_model
from tradeground_llm.packing import enable_packing
from tradeground_llm.prepacking import SIMD_LAYERS, prepack_layers
from tradeground_llm.simd_layers import SimdGatedMlp, SimdLinear, SimdRmsNorm
from tradeground_llm.simd_runner import SimdRunner
from tradeground_llm.simd_self_attention import SimdSelfAttention
from tradeground_llm.transformers_backend import TransformersBackend

LAYER_CLASSES = {SimdLinear, SimdGatedMlp, SimdRmsNorm, SimdSelfAttention}
pytestmark = pytest.mark.skipif(not has_openmp_pool(), reason="torch has no GNU OpenMP runtime")


@pytest.fixture(autouse=True)
def inference_mode():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def packed_model(save_tiny_model):
    model = load_model(save_tiny_model(head_dim=32, num_attention_heads=8), torch.device("cpu"), torch.float32)
    assert enable_packing(model)
    return model


@given(
    row_count=st.integers(0, 110),
    in_features=st.integers(1, 40) | st.sampled_from([1536, 1537, 3100]),
    out_features=st.integers(1, 150) | st.just(700),
    has_bias=st.booleans(),
    is_bfloat16=st.booleans(),
    thread_count=st.integers(1, 3),
)
def test_linear_layer_equals_torch(row_count, in_features, out_features, has_bias, is_bfloat16, thread_count):
    linear = torch.nn.Linear(in_features, out_features, has_bias)
    if is_bfloat16:
        linear.bfloat16().float()
    inputs = torch.randn(1, in_features, row_count).mT
    with limit_threads(thread_count):
        torch.testing.assert_close(SimdLinear(linear)(inputs), linear(inputs), atol=2e-5, rtol=0)


def test_weights_are_stored_in_bfloat16_only_if_no_bit_is_lost():
    linear = torch.nn.Linear(32, 32, bias=False).bfloat16().float()
    assert SimdLinear(linear).packed_weight.nbytes == 2 * 32 * 32
    linear.weight[31, 7] = 1 + 2**-23
    assert torch.equal(SimdLinear(linear)(torch.eye(32)), linear.weight.T)


def test_a_row_does_not_depend_on_the_batch_or_the_thread_count():
    layer = SimdLinear(torch.nn.Linear(1600, 70))
    inputs = torch.randn(101, 1600)
    with limit_threads(3):
        expected = layer(inputs)
    with limit_threads(1):
        assert torch.equal(torch.cat([layer(chunk) for chunk in inputs.split(7)]), expected)


def test_inputs_of_another_size_are_rejected():
    with pytest.raises(ValueError, match="reshape"):
        SimdLinear(torch.nn.Linear(32, 16))(torch.zeros(2, 16))


@pytest.mark.parametrize("input_scale", [1e-3, 1, 1e3])
def test_gated_mlp_and_norm_equal_transformers(input_scale):
    mlp = LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=80, mlp_bias=True))
    norm = LlamaRMSNorm(64)
    norm.weight.normal_()
    inputs = torch.randn(2, 9, 64) * input_scale
    assert (SimdGatedMlp(mlp)(inputs) - mlp(inputs)).norm() < 1e-6 * mlp(inputs).norm()
    torch.testing.assert_close(SimdRmsNorm(norm.weight, norm.variance_epsilon)(inputs), norm(inputs))


def test_exponential_is_accurate_and_saturates():
    @numba.njit
    def apply_exp(values):
        for offset in range(0, len(values), FLOAT32_WIDTH):
            store_vector(values, offset, compute_exp(load_vector(values, offset)))
        return values

    arguments = np.linspace(-64, 64, 10_000 * FLOAT32_WIDTH, dtype=np.float32)
    np.testing.assert_allclose(apply_exp(arguments.copy()), np.exp(arguments.astype(float)), rtol=3e-7)
    extremes = np.resize(np.float32([-np.inf, -1e30, -65, 65, np.inf, np.nan]), FLOAT32_WIDTH)
    np.testing.assert_allclose(apply_exp(extremes)[:6], [0, 0, 0, np.exp(64), np.exp(64), np.nan], rtol=3e-7)


@given(
    prefix_length=st.integers(0, 40),
    prompt_lengths=st.lists(st.integers(1, 40), min_size=2, max_size=2),
    rejected_count=st.integers(0, 20),
    draft_length=st.integers(1, 15),
)
def test_runner_equals_masked_attention(packed_model, prefix_length, prompt_lengths, rejected_count, draft_length):
    """The passes prefill two rows, copy one of them, and overwrite the entries of rejected drafts."""
    tokens = torch.randint(400, (200,), generator=torch.Generator().manual_seed(0)).tolist()
    first_length, second_length = prompt_lengths

    def compute_logits(runner_class):
        runner = runner_class(packed_model, record_attention_specs(packed_model), 3, 55, 40)
        runner.load_prefix(tokens[:prefix_length])
        prefill = [
            RowInput(0, prefix_length, tokens[50:][:first_length], first_length),
            RowInput(2, prefix_length, tokens[100:][:second_length], 1),
        ]
        prefill_logits = runner.compute_logits(prefill)
        runner.row_cache.copy_rows([2], [1], second_length)
        continuation = [
            RowInput(0, prefix_length + max(first_length - rejected_count, 0), tokens[150:][:draft_length], 1),
            RowInput(1, prefix_length + second_length, tokens[170:][:draft_length], draft_length),
        ]
        return torch.cat([prefill_logits, runner.compute_logits(continuation)])

    torch.testing.assert_close(compute_logits(SimdRunner), compute_logits(ForwardRunner), atol=2e-4, rtol=0)


def test_a_pass_that_exceeds_the_cache_is_rejected(packed_model):
    runner = SimdRunner(packed_model, record_attention_specs(packed_model), 1, 16, 16)
    with pytest.raises(IndexError, match="49 of 48 cache slots"):
        runner.compute_logits([RowInput(0, 47, [1, 2], 1)])


@pytest.mark.parametrize(
    ("kind", "options", "expected_classes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, LAYER_CLASSES),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, LAYER_CLASSES),
        ("mistral", {"sliding_window": 8}, LAYER_CLASSES),
        ("qwen3", {"head_dim": 32}, LAYER_CLASSES - {SimdSelfAttention}),
        ("llama", {"hidden_size": 40, "intermediate_size": 50}, {SimdLinear, SimdSelfAttention}),
    ],
)
def test_prepacked_model_equals_transformers(save_tiny_model, kind, options, expected_classes):
    model = load_model(save_tiny_model(kind, **options), torch.device("cpu"), torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_()
    expected = model(torch.arange(20)[None]).logits[0]
    assert enable_packing(model)
    prepack_layers(model, SIMD_LAYERS)
    assert LAYER_CLASSES.intersection(map(type, model.modules())) == expected_classes
    specs = record_attention_specs(model)
    runner_class = SimdRunner if SimdRunner.supports_attention(model, specs) else ForwardRunner
    logits = runner_class(model, specs, 1, 20, 0).compute_logits([RowInput(0, 0, list(range(20)), 20)])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_backend_gives_the_same_tokens_with_and_without_the_kernels(tiny_model, monkeypatch):
    prompts = [ChatPrompt([{"role": "user", "content": "price " * (seed // 2 * 9)}], seed) for seed in range(6)]
    completions = []
    for uses_kernels in (False, True):
        monkeypatch.setattr(simd_layers, "can_use_matmul_kernel", lambda value=uses_kernels: value)
        config = GenerationConfig(max_new_tokens=48, dtype="float32", device="cpu", temperature=1)
        backend = TransformersBackend(tiny_model, config)
        completions.append(backend.generate(prompts))
        assert isinstance(backend.decoder.runner, SimdRunner) == uses_kernels
        assert isinstance(backend.model.lm_head, SimdLinear) == uses_kernels
    assert completions[0] == completions[1]
