"""The endpoint back end against a real llama.cpp server, which serves a tiny random model."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from playground.engine.actions import INVALID, ActionSpace
from playground.protocol.completion import build_completion_pattern, split_completion
from playground.protocol.instructions import TEXT_FORMAT
from tests.support.chat_templates import CHAT_TEMPLATES
from tradeground_base.errors import UserError
from tradeground_llm.backend import ChatPrompt, GenerationConfig, collect_completions
from tradeground_llm.endpoint_backend import EndpointBackend
from tradeground_llm.endpoint_config import EndpointConfig

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")

HIDDEN_SIZE = 32
CONTEXT_LENGTH = 512
MESSAGES = [{"role": "system", "content": "You trade."}, {"role": "user", "content": "price: 100.0"}]
# Ġ is a space and Ċ a newline. The closing tag is a single token, so random thinking ends quickly.
TOKENS = [*map(chr, range(33, 127)), "Ġ", "Ċ", "ab", "</thinking>", "<action>", "</action>", "<|im_end|>"]


def write_model(path):
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_feed_forward_length(HIDDEN_SIZE)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(len(TOKENS) - 1)
    rng = np.random.default_rng(0)
    writer.add_tensor("token_embd.weight", rng.normal(0, 0.02, (len(TOKENS), HIDDEN_SIZE)).astype("f4"))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(HIDDEN_SIZE, "f4"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", rng.normal(0, 0.02, (HIDDEN_SIZE, HIDDEN_SIZE)).astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def start_server(directory, *arguments):
    model = directory / "tiny.gguf"
    write_model(model)
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --threads 1 --parallel 2 --ctx-size {2 * CONTEXT_LENGTH}"
    with subprocess.Popen(["llama-server", "--model", model, *options.split(), *arguments]) as server:
        try:
            yield f"http://127.0.0.1:{port}/v1"  # the back end waits for it to start
        finally:
            server.kill()


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("llama")) as server_url:
        yield server_url


@pytest.fixture(scope="module", params=["open_think", "always_think"])
def reasoning_base_url(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    (directory / "template.jinja").write_text(CHAT_TEMPLATES[request.param])
    with start_server(directory, "--jinja", "--chat-template-file", directory / "template.jinja") as base_url:
        yield base_url


def create_backend(base_url, max_new_tokens=None, **config):
    limit_config = {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    return EndpointBackend(
        "tiny", GenerationConfig(temperature=1, **limit_config), EndpointConfig(base_url=base_url, **config)
    )


def test_backend_detects_context_length_and_usage(base_url):
    backend = create_backend(base_url, input_price=1e6)
    (completion,) = collect_completions(backend, [ChatPrompt(MESSAGES, pattern="Hold")])
    assert (completion.text, completion.is_cut_off, completion.cost) == ("Hold", False, completion.prompt_tokens)
    assert completion.prompt_tokens > len("You trade.price: 100.0")
    assert (backend.get_context_length(), backend.max_new_tokens) == (CONTEXT_LENGTH, CONTEXT_LENGTH // 2)


@pytest.mark.parametrize("action_space", [ActionSpace(["A"]), ActionSpace(["A.B", "C-D"], -1, 2)])
def test_grammar_gives_valid_reproducible_completions(base_url, action_space):
    prompts = [
        ChatPrompt(MESSAGES, seed, build_completion_pattern(action_space), text_format=TEXT_FORMAT)
        for seed in [*range(12), 0]
    ]
    # Generated character by character, the tags would exceed the tokens reserved for the action.
    tag_token_bias = {"logit_bias": {TOKENS.index(tag): 100 for tag in ("<action>", "</action>")}}
    completions = collect_completions(create_backend(base_url, 96, extra_body=tag_token_bias), prompts)
    assert max(completion.completion_tokens for completion in completions) > 64  # some thinking needed a second call
    finished_texts = [completion.text for completion in completions if not completion.is_cut_off]
    assert (len(finished_texts), len(set(finished_texts))) == (13, 12)
    assert all(re.fullmatch(build_completion_pattern(action_space), text) for text in finished_texts)
    assert INVALID not in {action_space.parse_order(split_completion(text).action).kind for text in finished_texts}
    assert completions[0].text == completions[-1].text


@pytest.mark.parametrize(
    ("generated", "expected_action"),
    [
        ("Should I answer <action>Buy 100%</action>", None),
        ("Should I answer <action>Buy 100%</action>? No.</think><action>Hold</action>", "Hold"),
        ("</think><action>Hold</action>", "Hold"),
    ],
)
def test_action_inside_template_opened_think_is_not_parsed(reasoning_base_url, generated, expected_action):
    backend = create_backend(reasoning_base_url, 128, extra_body={"grammar": f'root ::= "{generated}"'})
    (completion,) = collect_completions(backend, [ChatPrompt(MESSAGES)])
    assert (split_completion(completion.text).action, completion.is_cut_off) == (expected_action, False)


def test_grammar_gives_valid_completions_under_a_reasoning_template(reasoning_base_url):
    pattern = build_completion_pattern(ActionSpace(["A"]))
    tag_token_bias = {"logit_bias": {TOKENS.index(tag): 100 for tag in ("<action>", "</action>")}}
    backend = create_backend(reasoning_base_url, 96, extra_body=tag_token_bias)
    completions = collect_completions(
        backend, [ChatPrompt(MESSAGES, seed, pattern, text_format=TEXT_FORMAT) for seed in range(8)]
    )
    assert max(completion.completion_tokens for completion in completions) > 64  # some thinking needed a second call
    assert all(re.fullmatch(pattern, completion.text) for completion in completions)


def test_completion_at_token_limit_is_cut_off(base_url):
    (completion,) = collect_completions(create_backend(base_url, 48), [ChatPrompt(MESSAGES, pattern="[0-9]{100}")])
    assert (completion.is_cut_off, completion.completion_tokens, len(completion.text)) == (True, 48, 48)


def test_server_context_error_suggests_flags(base_url):
    with pytest.raises(UserError, match=r"answered 400.*--history"):
        collect_completions(
            create_backend(base_url, 48, context_length=9999), [ChatPrompt([{"role": "user", "content": "1" * 600}])]
        )
