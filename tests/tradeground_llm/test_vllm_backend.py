"""The vLLM back end against a mock engine with scripted outputs, because vLLM requires a GPU."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from playground.engine.actions import ActionSpace
from playground.protocol.completion import build_completion_pattern, split_completion
from playground.protocol.instructions import TEXT_FORMAT
from tradeground_base.errors import UserError
from tradeground_llm.backend import ChatPrompt, GenerationConfig, collect_completions
from tradeground_llm.transformers_backend import TransformersBackend
from tradeground_llm.vllm_backend import VllmBackend, configure_vllm_environment

MESSAGES = [{"role": "user", "content": "Decide."}]
GIGABYTE = 10**9
PATTERN = build_completion_pattern(ActionSpace(["A"]))


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def model_directory(tmp_path):
    """A model directory whose tokenizer has one token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").touch()
    return str(tmp_path / "model")


@pytest.fixture
def mock_engine(model_directory, monkeypatch):
    """A mock engine that returns the next text of its `script`, up to the stop string or the token limit."""
    tokenizer = TransformersBackend(model_directory).tokenizer
    mock_engine = SimpleNamespace(script=[], calls=[], model_config=SimpleNamespace(max_model_len=512))

    def generate_output(prompt, sampling_params, lora):
        mock_engine.calls.append((tokenizer.decode(prompt["prompt_token_ids"]), sampling_params, lora))
        text = mock_engine.script.pop(0)
        stop = ""
        if sampling_params.stop:
            text, stop, _ = text.partition(sampling_params.stop[0])
        tokens = tokenizer.encode(text + (stop or "<end>"))
        reasons = ("length", None) if len(tokens) > sampling_params.max_tokens else ("stop", stop or None)
        output = SimpleNamespace(token_ids=tokens[: sampling_params.max_tokens])
        output.finish_reason, output.stop_reason = reasons
        return SimpleNamespace(outputs=[output])

    def create_engine(**options):
        mock_engine.options = options
        return mock_engine

    def generate_outputs(prompts, sampling_params, use_tqdm, lora_request):
        return [generate_output(*call, lora_request) for call in zip(prompts, sampling_params, strict=True)]

    mock_engine.generate = generate_outputs
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (24 * GIGABYTE, 40 * GIGABYTE))
    for name, members in {
        "vllm": {"LLM": create_engine, "SamplingParams": SimpleNamespace},
        "vllm.sampling_params": {"StructuredOutputsParams": SimpleNamespace},
        "vllm.lora.request": {"LoRARequest": lambda *arguments: arguments},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    return mock_engine


def write_adapter(base_model, directory, **config):
    directory.mkdir()
    (directory / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": base_model, "r": 4, **config})
    )
    (directory / "adapter_model.safetensors").touch()
    return str(directory)


def test_completion_is_continued_only_after_stop_string_in_thinking(model_directory, mock_engine):
    quoted_action = "<thinking>Not <action>Buy 9%</action>"
    continuation = ".</thinking><action>Hold</action>"
    mock_engine.script += [
        quoted_action,
        "<action>Sell 5%</action> and more",
        "<action>Buy 5%",
        "la" * 200,
        continuation,
    ]
    backend = VllmBackend(model_directory, GenerationConfig(max_new_tokens=100))
    completions = collect_completions(
        backend, [ChatPrompt(MESSAGES, seed, text_format=TEXT_FORMAT) for seed in (10, 20, 30, 40)]
    )
    assert [(completion.text, completion.is_cut_off) for completion in completions] == [
        (quoted_action + continuation, False),
        ("<action>Sell 5%</action>", False),
        ("<action>Buy 5%", False),
        ("la" * 50, True),
    ]
    assert [sampling_params.seed for _, sampling_params, _ in mock_engine.calls] == [
        10,
        20,
        30,
        40,
        10 + len(quoted_action),
    ]
    assert (mock_engine.calls[-1][0], mock_engine.calls[-1][1].max_tokens) == (
        "Decide.\n" + quoted_action,
        100 - len(quoted_action),
    )
    assert completions[0].prompt_tokens == TransformersBackend(model_directory).count_tokens(ChatPrompt(MESSAGES)) == 8


def test_generation_without_a_text_format_has_no_stop_string(model_directory, mock_engine):
    mock_engine.script += ["<action>Hold</action> and more", "la" * 200]
    completions = collect_completions(
        VllmBackend(model_directory, GenerationConfig(max_new_tokens=100)), [ChatPrompt(MESSAGES)] * 2
    )
    outcomes = [(completion.text, completion.is_cut_off) for completion in completions]
    assert outcomes == [("<action>Hold</action> and more", False), ("la" * 50, True)]


def test_action_inside_template_opened_think_does_not_end_the_completion(model_directory, mock_engine):
    Path(model_directory, "chat_template.jinja").write_text("{{ messages[0].content }}<think>\n")
    quoted_action = "Should I answer <action>Buy 100%</action>"
    mock_engine.script += [quoted_action, quoted_action, quoted_action, "</think><action>Hold</action>", "", "la" * 200]
    completions = collect_completions(
        VllmBackend(model_directory, GenerationConfig(max_new_tokens=100)),
        [ChatPrompt(MESSAGES, text_format=TEXT_FORMAT)] * 3,
    )
    assert completions[0].text == f"<think>{quoted_action}</think><action>Hold</action>"
    outcomes = [(split_completion(completion.text).action, completion.is_cut_off) for completion in completions]
    assert outcomes == [("Hold", False), (None, False), (None, True)]


@pytest.mark.parametrize(("length", "kept_length"), [(200, 58), (53, 53), (40, 40)])
def test_grammar_closes_thinking_before_token_limit(model_directory, mock_engine, length, kept_length):
    action = "\n<action>Hold</action>"
    mock_engine.script += [f"{'m' * length}</thinking>{action}", action]
    backend = VllmBackend(model_directory, GenerationConfig(max_new_tokens=100))
    (completion,) = collect_completions(backend, [ChatPrompt(MESSAGES, pattern=PATTERN, text_format=TEXT_FORMAT)])
    first_params, second_params = (sampling_params for _, sampling_params, _ in mock_engine.calls)
    assert mock_engine.calls[0][0] == "Decide.\n<thinking>"
    assert (first_params.structured_outputs.regex, first_params.max_tokens) == (PATTERN.removeprefix("<thinking>"), 58)
    assert re.fullmatch(second_params.structured_outputs.regex, action)
    assert mock_engine.calls[1][0] == f"Decide.\n<thinking>{'m' * kept_length}</thinking>"
    # At one token per byte, the longest thinking leaves the action one token short.
    assert (split_completion(completion.text).action, completion.is_cut_off) == (
        (None, True) if kept_length == 58 else ("Hold", False)
    )


def test_prefill_holds_only_the_tokens_that_the_grammar_forces(model_directory, mock_engine):
    # With these merges, the start tag's last character can form one token with the thinking's first.
    path = Path(model_directory, "tokenizer.json")
    values = json.loads(path.read_text())
    merges = [["t", "h"], ["i", "n"], [">", "T"]]
    vocabulary = values["model"]["vocab"]
    vocabulary |= {"".join(merge): len(vocabulary) + index for index, merge in enumerate(merges)}
    values["model"]["merges"] = merges
    values["added_tokens"][0]["id"] = len(vocabulary)
    path.write_text(json.dumps(values))
    backend = VllmBackend(model_directory)
    rest = ">The trend is up.</thinking>\n<action>Buy 5%</action>"
    requests = []

    def run_requests(new_requests):
        requests.extend(new_requests)
        return [SimpleNamespace(token_ids=backend.tokenizer.encode(rest), finish_reason="stop", stop_reason=None)]

    backend.run_requests = run_requests
    (completion,) = backend.generate([ChatPrompt(MESSAGES, pattern=PATTERN, text_format=TEXT_FORMAT)])
    assert completion.tokens == backend.tokenizer.encode(f"<thinking{rest}")
    (request,) = requests
    assert re.fullmatch(request.pattern, rest)
    forced_tokens = request.prompt[len(completion.prompt) :]
    assert backend.tokenizer.convert_ids_to_tokens(forced_tokens) == ["<", "th", "in", "k", "in", "g"]
    # vLLM's masks would allow no other tokens, so the distribution is unchanged.
    matcher = LLMatcher(from_tokenizer(backend.tokenizer), LLMatcher.grammar_from_regex(PATTERN))
    for token in forced_tokens:
        assert [index for index, bias in enumerate(matcher.compute_logit_bias()) if bias] == [token]
        matcher.consume_token(token)


@pytest.mark.parametrize("pattern", [None, "<thinking>x+", "Yes|Yeah"])
def test_no_prefill_without_a_pattern_whose_forced_text_is_within_the_start_tag(model_directory, mock_engine, pattern):
    mock_engine.script += ["<action>Hold</action>"]
    collect_completions(VllmBackend(model_directory), [ChatPrompt(MESSAGES, pattern=pattern, text_format=TEXT_FORMAT)])
    ((prompt, sampling_params, _),) = mock_engine.calls
    assert (prompt, pattern and sampling_params.structured_outputs.regex) == ("Decide.\n", pattern)


def test_adapter_is_loaded_on_base_model(model_directory, mock_engine, tmp_path):
    adapter = write_adapter(model_directory, tmp_path / "adapter", rank_pattern={"q_proj": 24})
    mock_engine.script += ["<action>Hold</action>"]
    collect_completions(VllmBackend(adapter), [ChatPrompt(MESSAGES)])
    assert (mock_engine.options["model"], mock_engine.options["tokenizer"]) == (model_directory, model_directory)
    assert (mock_engine.options["max_lora_rank"], mock_engine.calls[0][2]) == (32, ("adapter-1", 1, adapter))
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"


def test_sync_weights_assigns_new_adapter_id(tiny_model, mock_engine):
    trained_model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig(target_modules=["q_proj"])
    )
    backend = VllmBackend(tiny_model)
    saved_adapters = []

    def record_adapter(prompts, sampling_params, use_tqdm, lora_request):
        name, adapter_id, adapter_directory = lora_request
        saved_adapters.append((name, adapter_id, load_file(f"{adapter_directory}/adapter_model.safetensors")))
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[5], finish_reason="stop", stop_reason=None)])]

    mock_engine.generate = record_adapter
    for value in (1.0, 2.0):
        trained_model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data.fill_(value)
        backend.sync_weights(trained_model)
        assert backend.generate([ChatPrompt(MESSAGES)])[0].tokens == [5]
    assert [
        (name, adapter_id, max(map(torch.max, weights.values()))) for name, adapter_id, weights in saved_adapters
    ] == [
        ("adapter-2", 2, 1),
        ("adapter-3", 3, 2),
    ]
    assert mock_engine.options["enable_lora"]


def test_engine_takes_its_weights_and_half_of_the_remaining_free_memory(model_directory, mock_engine):
    os.truncate(Path(model_directory, "model.safetensors"), 16 * GIGABYTE)  # a sparse file
    VllmBackend(model_directory).get_context_length()
    assert mock_engine.options["gpu_memory_utilization"] == (16 + 4) / 40
    VllmBackend(model_directory, gpu_memory_utilization=0.3).get_context_length()
    assert mock_engine.options["gpu_memory_utilization"] == 0.3


@pytest.mark.parametrize(("local_world_size", "interface"), [("2", "eth0"), ("4", "lo")])
def test_only_a_single_node_binds_to_loopback(local_world_size, interface):
    os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE=local_world_size, NCCL_SOCKET_IFNAME="eth0")
    configure_vllm_environment()
    assert os.environ["NCCL_SOCKET_IFNAME"] == interface


def test_unsupported_adapter_length_or_device_is_rejected(model_directory, mock_engine, tmp_path):
    adapter_with_head = write_adapter(model_directory, tmp_path / "head", modules_to_save=["value_head"])
    with pytest.raises(UserError, match="plain LoRA"):
        VllmBackend(adapter_with_head).get_context_length()
    with pytest.raises(UserError, match="adapter on an adapter"):
        VllmBackend(write_adapter(adapter_with_head, tmp_path / "stacked")).get_context_length()
    adapter = write_adapter(model_directory, tmp_path / "adapter")
    with pytest.raises(UserError, match="only in 16 bits"):
        VllmBackend(adapter, GenerationConfig(dtype="float32")).get_context_length()
    with pytest.raises(UserError, match="context of 512"):
        collect_completions(VllmBackend(model_directory, GenerationConfig(max_new_tokens=510)), [ChatPrompt(MESSAGES)])
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        VllmBackend(model_directory, GenerationConfig(device="cuda:1"))


def test_missing_vllm_error_names_extra(model_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(UserError, match="`vllm` extra"):
        collect_completions(VllmBackend(model_directory), [ChatPrompt(MESSAGES)])
