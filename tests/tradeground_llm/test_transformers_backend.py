import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import scaled_dot_product_attention

from playground.engine.actions import INVALID
from playground.envs.text import TextEnv
from playground.protocol.completion import build_completion_pattern
from playground.protocol.instructions import TEXT_FORMAT
from tests.builders import make_scenario, parse_first_order
from tradeground_base.errors import UserError
from tradeground_base.hardware import has_bfloat16
from tradeground_base.openmp import has_openmp_pool
from tradeground_llm.backend import ChatPrompt, GenerationConfig, collect_completions
from tradeground_llm.decoding import PackedDecoder
from tradeground_llm.drafting import NgramDrafter
from tradeground_llm.forward_runner import ForwardRunner, RowInput
from tradeground_llm.kv_cache import record_attention_specs
from tradeground_llm.loading import load_model, render_prompt_text
from tradeground_llm.lora import merge_adapter
from tradeground_llm.packing import PaddedAttentionLayout, enable_packing
from tradeground_llm.prepacking import ONEDNN_LAYERS, SIMD_LAYERS, prepack_layers
from tradeground_llm.transformers_backend import TransformersBackend

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def env():
    return TextEnv(make_scenario("sim:easy,bars=100", episodes=5))


@pytest.fixture
def prompts(env):
    return [
        ChatPrompt(
            env.instructions.conversation(text_observation.observations),
            text_observation.episode,
            text_format=TEXT_FORMAT,
        )
        for text_observation in env.reset()
    ]


def create_backend(directory, **config):
    return TransformersBackend(
        directory, GenerationConfig.parse_values({"max_new_tokens": 48, "dtype": "float32", "device": "cpu", **config})
    )


def generate_texts(backend, prompts):
    return [completion.text for completion in collect_completions(backend, prompts)]


def save_adapter(base_model, directory):
    torch.manual_seed(0)
    get_peft_model(
        load_model(base_model, CPU, torch.float32), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ).save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize(
    ("kind", "options", "is_packed"),
    [
        ("llama", {}, True),
        ("adapter", {}, True),
        ("mistral", {"sliding_window": 24}, True),
        ("qwen2", {}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("gpt2", {}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_batched_decoding_equals_unbatched_generate(
    save_tiny_model, tiny_model, tmp_path, prompts, kind, options, is_packed
):
    directory = save_adapter(tiny_model, tmp_path) if kind == "adapter" else save_tiny_model(kind, **options)
    backend = create_backend(directory, batch_size=3)
    reference_model = load_model(directory, CPU, torch.float32).eval()
    expected = []
    for prompt in prompts:
        inputs = backend.tokenizer(render_prompt_text(backend.tokenizer, prompt.messages), return_tensors="pt")
        tokens = reference_model.generate(**inputs, do_sample=False, max_new_tokens=48)[0, inputs.input_ids.shape[1] :]
        expected.append(backend.tokenizer.decode(tokens, skip_special_tokens=True))
    assert generate_texts(backend, prompts) == expected
    assert isinstance(backend.decoder, PackedDecoder) == is_packed
    assert generate_texts(backend, [replace(prompt, draft_completions=expected * 2) for prompt in prompts]) == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_grammar_makes_random_model_output_valid(tiny_model, env, prompts, temperature):
    backend = create_backend(tiny_model, temperature=temperature, dtype="auto")
    assert {parse_first_order(text, env.action_space).kind for text in generate_texts(backend, prompts)} == {INVALID}
    completions = collect_completions(
        backend, [replace(prompt, pattern=build_completion_pattern(env.action_space)) for prompt in prompts]
    )
    assert all(
        parse_first_order(completion.text, env.action_space).kind != INVALID and not completion.is_cut_off
        for completion in completions
    )


def test_sampling_depends_only_on_prompt_and_seed(tiny_model, prompts):
    backend = create_backend(tiny_model, temperature=0.7)
    batch_texts = generate_texts(backend, prompts)
    assert generate_texts(backend, [replace(prompts[2], draft_completions=batch_texts)]) == batch_texts[2:3]
    (reseeded_text,) = generate_texts(backend, [replace(prompts[2], seed=99)])
    assert reseeded_text != batch_texts[2]
    repeated_prompts = [prompts[2], replace(prompts[2], seed=99), prompts[0], prompts[2]]
    assert generate_texts(backend, repeated_prompts) == [batch_texts[2], reseeded_text, batch_texts[0], batch_texts[2]]


def test_draft_length_depends_on_pass_cost_at_branch_point():
    drafter = NgramDrafter([[1, 2, 3, *range(10, 20)], [1, 2, 3, *range(20, 30)]] * 50)
    # After the branch point, half of the drafts would waste ten tokens and the other half would save a pass.
    assert drafter.draft_tokens([], pass_cost=4) == [1, 2, 3]
    assert drafter.draft_tokens([], pass_cost=16)[:12] == [1, 2, 3, *range(10, 19)]
    assert drafter.draft_tokens([7, 3, 20], pass_cost=4)[:8] == list(range(21, 29))


def test_unpredictable_completions_give_no_drafts():
    completions = torch.randint(30, (20, 50), generator=torch.Generator().manual_seed(0)).tolist()
    drafter = NgramDrafter(completions)
    assert all(drafter.draft_tokens([99, *completion[10:12]], pass_cost=4) == [] for completion in completions)
    assert NgramDrafter(completions[:1]).draft_tokens([], pass_cost=4)[:2] == completions[0][:2]


@pytest.mark.skipif(not (torch.backends.mkldnn.is_available() and has_openmp_pool()), reason="torch lacks the kernels")
@pytest.mark.parametrize("classes", [ONEDNN_LAYERS, SIMD_LAYERS])
@pytest.mark.parametrize("is_merged", [False, True])
def test_prepacked_layers_match_adapter_logits(tiny_model, tmp_path, is_merged, classes):
    dtype = torch.bfloat16 if classes is ONEDNN_LAYERS and has_bfloat16(CPU) else torch.float32
    model = load_model(save_adapter(tiny_model, tmp_path), CPU, dtype)
    tokens = torch.arange(40)[None]
    with torch.no_grad():
        expected = model(tokens).logits.float()
        if is_merged:
            merge_adapter(model)
        assert enable_packing(model)
        prepack_layers(model, classes)
        runner = ForwardRunner(model, record_attention_specs(model), row_count=1, length=40, prefix_length=0)
        logits = runner.compute_logits([RowInput(0, 0, tokens[0].tolist(), 40)])
    assert (logits - expected).norm() < (1e-5 if dtype == torch.float32 else 0.05) * expected.norm()
    module_types = [type(module) for module in model.modules()]
    assert torch.nn.Linear not in module_types
    assert module_types.count(classes.gated_mlp) == 2 * is_merged


def test_merge_adapter_preserves_updates_below_bfloat16_ulp():
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(512, 512)), LoraConfig(r=8, target_modules=["0"]))
    layer = model.bfloat16().base_model.model[0]
    with torch.no_grad():
        layer.base_layer.weight.fill_(-1.5)  # the ULP here is 2**-7
        layer.lora_A.default.weight.fill_(2**-7)
        layer.lora_B.default.weight.fill_(2**-7)
    merge_adapter(model)
    changes = model.base_model.model[0].weight.detach().float().mean(1) + 1.5
    assert changes.tolist() == pytest.approx([8 * 2**-14] * 512, rel=0.1)


@pytest.mark.parametrize("window", [None, 100])
def test_blockwise_attention_matches_fused_kernel_output_and_gradient(window):
    torch.manual_seed(0)
    layout = PaddedAttentionLayout([70, 0, 35], [300, 120, 290], CPU)
    states = [torch.randn(shape).bfloat16() for shape in [(710, 4, 8), (3, 2, 370, 8), (3, 2, 370, 8)]]
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in states]
        output = layout.compute_attention(*inputs, None, window)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    assert all((blockwise - fused).norm() < 0.02 * fused.norm() for fused, blockwise in zip(*results, strict=True))


@pytest.mark.parametrize("window", [None, 20, 64])
@pytest.mark.parametrize("start_position", [0, 9])
def test_rows_with_equal_starts_need_no_mask_and_match_masked_attention(start_position, window):
    torch.manual_seed(0)
    token_counts = [40, 7, 33]
    layout = PaddedAttentionLayout([start_position] * 3, token_counts, CPU, key_length_multiple=32)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(80, 4, 8), (3, 2, 64, 8), (3, 2, 64, 8)]]
    output = layout.compute_attention(*inputs, 0.3, window)
    assert bool(layout._masks) == (window == 20)

    expected_rows = []
    for query, keys, values in zip(inputs[0].split(token_counts), *inputs[1:], strict=True):
        distances = torch.arange(len(query))[:, None] + start_position - torch.arange(64)
        is_visible = (distances >= 0) & (distances < (window or 64))
        row = scaled_dot_product_attention(query.transpose(0, 1), keys, values, is_visible, scale=0.3, enable_gqa=True)
        expected_rows.append(row.transpose(0, 1))
    results = [
        [tensor, *torch.autograd.grad(tensor.square().sum(), inputs)] for tensor in (output, torch.cat(expected_rows))
    ]
    torch.testing.assert_close(*results)


def test_prompt_exceeding_context_length_is_rejected(save_tiny_model, prompts):
    with pytest.raises(UserError, match="context of 100"):
        generate_texts(create_backend(save_tiny_model(max_position_embeddings=100)), prompts)


def test_missing_or_corrupt_weights_raise_user_error(tiny_model, tmp_path, prompts):
    weights = Path(shutil.copytree(tiny_model, tmp_path / "model")) / "model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "layers.1" not in name}, weights)
    with pytest.raises(UserError, match="lack the weights"):
        generate_texts(create_backend(str(weights.parent)), prompts)
    weights.write_bytes(b"cut short")
    with pytest.raises(UserError, match="Cannot load the model"):
        generate_texts(create_backend(str(weights.parent)), prompts)
