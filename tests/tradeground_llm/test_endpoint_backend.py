import asyncio
import logging
import threading
import time

import pytest

from playground.protocol.completion import split_completion
from playground.protocol.instructions import TEXT_FORMAT
from tests.support.loopback_llm import (
    HOLD_COMPLETION,
    LoopbackLlmServer,
    ScriptedResponse,
    make_completion_response,
    make_error_response,
)
from tradeground_base.errors import UserError
from tradeground_llm import endpoint_client
from tradeground_llm.backend import ChatPrompt, GenerationConfig, collect_completions
from tradeground_llm.endpoint_backend import EndpointBackend
from tradeground_llm.endpoint_config import EndpointConfig

API_KEY = "sk-made-up-for-tests"


@pytest.fixture(autouse=True)
def zero_retry_delays(monkeypatch):
    monkeypatch.setattr("tradeground_llm.endpoint_backend._ATTEMPT_DELAYS_SECONDS", (0, 0, 0))


def create_backend(server, generation_config=None, **config):
    return EndpointBackend(
        "model", generation_config or GenerationConfig(), EndpointConfig(base_url=server.url, **config)
    )


def make_prompt(text="Decide.", **fields):
    return ChatPrompt([{"role": "user", "content": text}], text_format=TEXT_FORMAT, **fields)


def request_completion(server, generation_config=None, **config):
    return collect_completions(create_backend(server, generation_config, **config), [make_prompt()])[0]


def create_scripted_server(*responses):
    remaining_responses = iter(responses)
    return LoopbackLlmServer(lambda _: next(remaining_responses))


def make_models_route(*cards):
    return {"/v1/models": lambda _: ScriptedResponse({"data": list(cards)})}


VLLM_ROUTES = make_models_route(
    {"id": "base", "owned_by": "vllm", "max_model_len": 2048},
    {"id": "model", "owned_by": "vllm", "max_model_len": None, "parent": "base"},
)


def test_unknown_server_receives_only_standard_fields():
    with LoopbackLlmServer() as server:
        collect_completions(create_backend(server), [make_prompt(pattern="Hold", seed=5)])
        generation_config = GenerationConfig(temperature=0.5, max_new_tokens=256)
        sampling_backend = create_backend(server, generation_config, extra_body='{"top_p": 0.9, "temperature": null}')
        collect_completions(sampling_backend, [make_prompt(seed=2**63 + 5)])
    common_fields = {"model": "model", "messages": [{"role": "user", "content": "Decide."}]}
    assert [request.body for request in server.requests] == [
        {**common_fields, "max_tokens": 16384, "temperature": 0},
        {**common_fields, "max_tokens": 256, "seed": 5, "top_p": 0.9},
    ]


def test_completions_are_yielded_in_arrival_order_within_concurrency_limit():
    other_completions_arrived = threading.Event()

    def respond_to_request(request):
        if request.prompt == "0":
            other_completions_arrived.wait(5)
        return request.prompt

    received = []
    with LoopbackLlmServer(respond_to_request, delay_seconds=0.05) as server:
        for batch in create_backend(server, concurrency=3).complete_prompts(
            [make_prompt(str(index)) for index in range(7)]
        ):
            received += [(index, result.text) for index, result in batch.items()]
            if len(received) == 6:
                other_completions_arrived.set()
    assert received[-1] == (0, "0")
    assert sorted(received) == [(index, str(index)) for index in range(7)]
    assert server.max_concurrent_requests == 3


def test_failure_stops_new_requests_and_keeps_in_flight_completions():
    def respond_to_request(request):
        time.sleep(0 if request.prompt == "0" else 0.3)
        return make_error_response(402) if request.prompt == "0" else request.prompt

    completions = {}
    with LoopbackLlmServer(respond_to_request) as server, pytest.raises(UserError, match="Add credit"):
        for batch in create_backend(server, concurrency=3).complete_prompts(
            [make_prompt(str(index)) for index in range(9)]
        ):
            completions |= batch
    assert sorted(completions) == [1, 2]
    assert len(server.requests) == 3


def test_closing_iterator_cancels_pending_requests():
    with LoopbackLlmServer(delay_seconds=0.1) as server:
        batches = create_backend(server, concurrency=1).complete_prompts([make_prompt()] * 20)
        next(batches)
        batches.close()
        time.sleep(0.3)
    assert len(server.requests) <= 2


def test_backend_runs_inside_active_event_loop():
    async def run_notebook_cell():
        return request_completion(server)

    with LoopbackLlmServer() as server:
        assert asyncio.run(run_notebook_cell()).text == HOLD_COMPLETION


@pytest.mark.parametrize(
    ("generated_text", "action"),
    [
        (HOLD_COMPLETION, "Hold"),
        ("<thinking>Not <action>Buy 100%</action>.</thinking><action>Sell 5%</action>", "Sell 5%"),
        ("Perhaps <action>Buy 100%</action>. No.</think><action>Sell 5%</action>", "Sell 5%"),
        ("<thinking>Up.</thinking><action>Buy 10%", None),
        ("<action>Buy 10%</action><action>Hold</action>", None),
    ],
)
def test_stop_string_stripping_does_not_change_action(generated_text, action):
    with LoopbackLlmServer(lambda request: generated_text.split(request.body.get("stop", ["\0"])[0])[0]) as server:
        assert split_completion(request_completion(server).text).action == action


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_field_is_separate_and_null_content_is_empty(field):
    with create_scripted_server(
        make_completion_response(None, "length", **{field: "<action>Buy 100%</action>"})
    ) as server:
        result = request_completion(server)
    assert (result.text, result.reasoning, result.is_cut_off) == ("", "<action>Buy 100%</action>", True)


@pytest.mark.parametrize(("reason", "is_cut_off"), [("stop", False), ("length", True), ("content_filter", True)])
def test_finish_reason_sets_is_cut_off(reason, is_cut_off):
    with create_scripted_server(make_completion_response(HOLD_COMPLETION, reason)) as server:
        assert request_completion(server).is_cut_off == is_cut_off


@pytest.mark.parametrize(
    "cache_usage", [{"prompt_cache_hit_tokens": 800}, {"prompt_tokens_details": {"cached_tokens": 800}}]
)
def test_cost_counts_cached_tokens(cache_usage):
    with create_scripted_server(
        make_completion_response(HOLD_COMPLETION, usage={"prompt_tokens": 1000, "completion_tokens": 50, **cache_usage})
    ) as server:
        result = request_completion(server, input_price=2, cached_input_price=0.5, output_price=10)
    assert (result.prompt_tokens, result.completion_tokens) == (1000, 50)
    assert result.cost == pytest.approx((400 + 400 + 500) / 1e6)


def test_llama_cpp_utf8_error_returns_truncated_completion():
    with LoopbackLlmServer(lambda _: make_error_response(500, "Failed to parse input at pos 22: <thinking>")) as server:
        assert request_completion(server).is_cut_off


def test_missing_usage_is_estimated():
    with create_scripted_server(make_completion_response("Buy 25%", usage={"prompt_tokens_details": None})) as server:
        assert request_completion(server, output_price=1e6).cost == 5  # Buy, space, 2, 5, %


def test_rate_limit_retry_honors_retry_after():
    with create_scripted_server(
        make_error_response(429, retry_after=0.15), make_error_response(429, retry_after=0.15), HOLD_COMPLETION
    ) as server:
        result = request_completion(server)
    assert (result.text, len(server.requests)) == (HOLD_COMPLETION, 3)
    assert 0.3 <= result.seconds < 1.1  # exponential backoff would take longer


def test_dropped_connection_and_aborted_completion_are_retried_and_billed():
    with create_scripted_server(
        ScriptedResponse(None), make_completion_response("<thi", "insufficient_system_resource"), HOLD_COMPLETION
    ) as server:
        result = request_completion(server, output_price=1e6)
    assert (result.text, result.cost) == (HOLD_COMPLETION, 40)


@pytest.mark.parametrize(
    ("response", "message", "request_count"),
    [
        (make_error_response(401), "No key was sent.*--api-key-env", 1),
        (make_error_response(404, "No such model."), "No such model.*/v1", 1),
        (make_error_response(400, "This model's maximum context length is 4096 tokens."), "--history", 1),
        (make_error_response(429), "--concurrency", 6),
        (make_error_response(429, retry_after=3600), "--concurrency", 1),
        (make_error_response(503), "503.*later", 6),
        (ScriptedResponse(b"", 307, {"Location": "/elsewhere"}), "Redirects are not followed", 1),
        (make_completion_response(HOLD_COMPLETION, "aborted"), "no finished completion .aborted", 3),
        (ScriptedResponse(b"<html>Welcome</html>"), "no finished completion.*Welcome", 3),
        (ScriptedResponse(b"", blank_line_count=2), "no finished completion", 3),
        (ScriptedResponse({"choices": []}), "no finished completion", 3),
        (ScriptedResponse({"error": {"message": "Overloaded"}}), "Overloaded", 3),
    ],
)
def test_request_failure_raises_user_error(response, message, request_count):
    with LoopbackLlmServer(lambda _: response) as server, pytest.raises(UserError, match=message):
        request_completion(server)
    assert len(server.requests) == request_count


def test_unreachable_endpoint_fails_generation_but_not_context_query(monkeypatch):
    monkeypatch.setattr(endpoint_client, "MAX_RETRIES", 1)
    with LoopbackLlmServer() as server:
        backend = create_backend(server)
    assert (backend.get_context_length(), backend.max_new_tokens) == (None, 16384)
    with pytest.raises(UserError, match="cannot be reached"):
        collect_completions(backend, [make_prompt()])


def test_timeout_cancels_slow_response():
    with create_scripted_server(
        ScriptedResponse(make_completion_response(HOLD_COMPLETION).body, blank_line_count=3),
        ScriptedResponse(b"", blank_line_count=500),
    ) as server:
        assert request_completion(server).text == HOLD_COMPLETION
        start_time = time.perf_counter()
        with pytest.raises(UserError, match=r"no response in 0\.4 s"):
            request_completion(server, timeout=0.4)
    assert time.perf_counter() - start_time < 2


def test_loading_vllm_server_is_detected_after_retries():
    error_responses = iter([make_error_response(503)] * 3)
    routes = {"/v1/models": lambda request: next(error_responses, None) or VLLM_ROUTES["/v1/models"](request)}
    with LoopbackLlmServer(routes=routes) as server:
        backend = create_backend(server)
        collect_completions(backend, [make_prompt(pattern="Hold")])
        assert create_backend(server, context_length=512).max_new_tokens == 256
    assert (backend.get_context_length(), backend.max_new_tokens) == (2048, 1024)
    assert server.requests[0].body["structured_outputs"] == {"regex": "Hold"}


def test_truncated_thinking_is_continued_by_second_request():
    def respond_to_request(request):
        is_continued = request.body.get("continue_final_message")
        return "<action>Hold</action>" if is_continued else make_completion_response("<thinking>Hmm</thi", "length")

    with LoopbackLlmServer(respond_to_request, routes=VLLM_ROUTES) as server:
        backend = create_backend(server, GenerationConfig(max_new_tokens=100), output_price=1e6)
        (result,) = collect_completions(backend, [make_prompt(pattern="<thinking>.*</thinking><action>Hold</action>")])
    assert (result.text, result.is_cut_off, result.cost) == (
        "<thinking>Hmm</thinking><action>Hold</action>",
        False,
        40,
    )
    assert [request.body["max_tokens"] for request in server.requests] == [68, 32]
    assert server.requests[1].prompt == "<thinking>Hmm</thinking>"
    assert server.requests[1].body["structured_outputs"] == {"regex": "<action>Hold</action>"}


def test_prompt_exceeding_ollama_context_is_rejected_before_sending():
    loaded_models = []

    def load_model(request):
        loaded_models.append({"name": request.body["model"] + ":latest", "context_length": 4096})
        return ScriptedResponse({"done": True})

    routes = {"/api/ps": lambda _: ScriptedResponse({"models": loaded_models}), "/api/generate": load_model}
    with LoopbackLlmServer(routes=routes | make_models_route({"id": "model:latest", "owned_by": "library"})) as server:
        with pytest.raises(UserError, match="context of 4096"):
            collect_completions(create_backend(server), [make_prompt("+0.25% " * 500)])
        assert not server.requests


def test_headers_contain_only_configured_api_key(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "DEEPSEEK_API_KEY"):
        monkeypatch.setenv(name, "not-for-this-server")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer not-for-this-server\nX-Team: red")
    monkeypatch.setenv("MY_KEY", API_KEY + "\n")
    with LoopbackLlmServer() as server:
        request_completion(server)
        request_completion(server, api_key_env="MY_KEY")
    headers_without_key, headers_with_key = (request.headers for request in server.requests)
    assert set(headers_without_key) == {
        "host",
        "accept",
        "accept-encoding",
        "content-type",
        "content-length",
        "user-agent",
    }
    assert headers_with_key == {**headers_without_key, "authorization": f"Bearer {API_KEY}"}


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_echoed_api_key_is_absent_from_errors_and_logs(status, monkeypatch, caplog):
    monkeypatch.setenv("MY_KEY", API_KEY)
    caplog.set_level(logging.DEBUG)
    with (
        LoopbackLlmServer(lambda _: make_error_response(status, f"Bad key {API_KEY}")) as server,
        pytest.raises(UserError) as error_info,
    ):
        request_completion(server, api_key_env="MY_KEY")
    assert API_KEY not in str(error_info.value) + caplog.text


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://API.deepseek.com/", "DEEPSEEK_API_KEY"),
        ("http://api.openai.com/v1", None),
        ("https://api.openai.com.example/v1", None),
        ("http://[::1]:8080/v1", None),
    ],
)
def test_default_api_key_variable_requires_provider_origin(url, variable):
    assert EndpointConfig(base_url=url).api_key_variable == variable


@pytest.mark.parametrize(
    "config",
    [
        {"base_url": f"https://me:{API_KEY}@localhost/v1"},
        {"base_url": f"https://localhost/v1?key={API_KEY}"},
        {"base_url": API_KEY},
        {"base_url": "http://localhost:99999"},
        {"base_url": "http://999.0.0.1"},
        {"api_key_env": API_KEY},
        {"extra_body": {"provider": {"api_key": API_KEY}}},
        {"extra_body": "{" + API_KEY},
        {"extra_body": "[" * 100_000},
        {"extra_body": '{"a": ' * 300 + "1" + "}" * 300},
        {"extra_body": {"stop": ["</action>"]}},
    ],
)
def test_invalid_config_error_omits_value(config):
    with pytest.raises(UserError, match=next(iter(config))) as error_info:
        EndpointConfig.parse_values(config)
    assert API_KEY not in str(error_info.value)


def test_missing_base_url_or_api_key_raises_user_error():
    with pytest.raises(UserError, match="--base-url"):
        EndpointBackend("model", GenerationConfig(), EndpointConfig())
    with LoopbackLlmServer() as server, pytest.raises(UserError, match="UNSET_KEY"):
        request_completion(server, api_key_env="UNSET_KEY")
