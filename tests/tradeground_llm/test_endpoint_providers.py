"""The endpoint back end against loopback servers that behave as particular providers do."""

import itertools

import pytest

from playground.protocol.completion import split_completion
from reward_models.judge import judge
from tests.support.loopback_llm import (
    HOLD_COMPLETION,
    LoopbackLlmServer,
    ScriptedResponse,
    make_completion_response,
    make_error_response,
)
from tradeground_base.errors import UserError
from tradeground_llm.backend import ChatPrompt, CostLimitedBackend, GenerationConfig, collect_completions
from tradeground_llm.endpoint_backend import EndpointBackend
from tradeground_llm.endpoint_config import EndpointConfig

PROMPT = ChatPrompt([{"role": "system", "content": "You trade."}, {"role": "user", "content": "Decide."}], seed=7)
PRICES = {"input_price": 1, "output_price": 10}
SEPARATE_REASONING = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 5120}
QUOTED_ACTION = "Should I answer <action>Buy 100%</action>"


def create_backend(server, temperature=0.0, query="", **config):
    return EndpointBackend(
        "model", GenerationConfig(temperature=temperature), EndpointConfig(base_url=server.url + query, **config)
    )


def request_completion(response, routes=None, **config):
    with LoopbackLlmServer(lambda _: response, routes=routes) as server:
        return collect_completions(create_backend(server, **config), [PROMPT])[0]


@pytest.mark.parametrize(
    "usage",
    [
        SEPARATE_REASONING,
        {**SEPARATE_REASONING, "completion_tokens_details": {"reasoning_tokens": 5000}},
        {**SEPARATE_REASONING, "completion_tokens": 5020, "completion_tokens_details": {"reasoning_tokens": 5000}},
        {"prompt_tokens": 100, "completion_tokens": 20, "completion_tokens_details": {"reasoning_tokens": 5000}},
        {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120, "reasoning_tokens": 5000},
        {"prompt_tokens": 100, "total_tokens": 5120},
        {"input_tokens": 100, "output_tokens": 5020},
    ],
)
def test_reasoning_tokens_are_billed_once(usage):
    result = request_completion(make_completion_response(HOLD_COMPLETION, usage=usage), **PRICES)
    assert (result.completion_tokens, result.cost) == (5020, pytest.approx(0.0503))


def test_billed_response_without_a_message_counts_toward_cost(monkeypatch):
    monkeypatch.setattr("tradeground_llm.endpoint_backend._ATTEMPT_DELAYS_SECONDS", (0, 0))
    responses = iter([ScriptedResponse({"choices": [], "usage": SEPARATE_REASONING}), HOLD_COMPLETION])
    with LoopbackLlmServer(lambda _: next(responses)) as server:
        (result,) = collect_completions(create_backend(server, **PRICES), [PROMPT])
    assert result.cost == pytest.approx(0.0503 + 0.0003)


def test_max_cost_stops_a_run_after_one_call(cli):
    with LoopbackLlmServer(lambda _: make_completion_response(HOLD_COMPLETION, usage=SEPARATE_REASONING)) as server:
        command = f"run --market sim:easy,bars=100 --episodes 8 --agent openai:m --base-url {server.url}"
        assert "cost of 0.0503" in cli(f"{command} --input-price 1 --output-price 10 --max-cost 0.1").error
    assert len(server.requests) == 1


@pytest.mark.parametrize("max_cost", [0.1, 0.3, 2.0])
def test_max_cost_holds_when_the_first_call_is_cheap(max_cost):
    responses = itertools.chain(
        [make_completion_response(HOLD_COMPLETION)],
        itertools.repeat(make_completion_response(HOLD_COMPLETION, usage=SEPARATE_REASONING)),
    )
    with LoopbackLlmServer(lambda _: next(responses)) as server:
        limited_backend = CostLimitedBackend(create_backend(server, **PRICES), max_cost)
        with pytest.raises(UserError, match="--max-cost"):
            collect_completions(limited_backend, [PROMPT] * 64)
    assert len(limited_backend.costs) == len(server.requests)
    assert max_cost - 0.0503 < sum(limited_backend.costs) <= max_cost


@pytest.mark.parametrize(
    "reasoning_chunk",
    [
        {"type": "thinking", "thinking": [{"type": "text", "text": QUOTED_ACTION}]},
        {"type": "thinking", "thinking": QUOTED_ACTION, "signature": "abc"},
        {"type": "reasoning", "text": QUOTED_ACTION},
        {"type": "text", "text": QUOTED_ACTION, "thought": True},
    ],
)
def test_chunked_content_separates_text_from_reasoning(reasoning_chunk):
    text_chunks = [
        {"type": "text", "text": HOLD_COMPLETION[:9]},
        {"type": "reference", "reference_ids": [1]},
        HOLD_COMPLETION[9:],
    ]
    result = request_completion(make_completion_response([reasoning_chunk, *text_chunks]))
    assert (result.text, result.reasoning) == (HOLD_COMPLETION, QUOTED_ACTION)
    assert request_completion(make_completion_response([reasoning_chunk])).text == ""


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<thought>", "</thought>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_action_inside_inline_reasoning_is_not_parsed(start, end):
    assert split_completion(request_completion(make_completion_response(start + QUOTED_ACTION)).text).action is None
    assert (
        split_completion(
            request_completion(make_completion_response(start + QUOTED_ACTION + end + HOLD_COMPLETION)).text
        ).action
        == "Hold"
    )
    assert (
        split_completion(
            request_completion(make_completion_response(QUOTED_ACTION + end + HOLD_COMPLETION)).text
        ).action
        == "Hold"
    )


@pytest.mark.parametrize("finish_reason", ["length", "MAX_TOKENS", None])
def test_completion_at_the_token_limit_is_cut_off(finish_reason):
    assert request_completion(
        make_completion_response(QUOTED_ACTION, finish_reason, {"completion_tokens": 16384})
    ).is_cut_off


@pytest.mark.parametrize(
    ("response", "expected_action"),
    [
        (make_completion_response(QUOTED_ACTION), None),
        (make_completion_response(f"{QUOTED_ACTION}</think>{HOLD_COMPLETION}"), "Hold"),
        (make_completion_response(HOLD_COMPLETION, reasoning=QUOTED_ACTION), "Hold"),
    ],
)
def test_vllm_server_template_that_opens_think_is_detected(response, expected_action):
    routes = {
        "/v1/models": lambda _: ScriptedResponse(
            {"data": [{"id": "model", "owned_by": "vllm", "max_model_len": 2048}]}
        ),
        "/tokenize": lambda request: ScriptedResponse(
            {"tokens": list(f"{request.prompt}<|assistant|><think>\n".encode())}
        ),
        "/detokenize": lambda request: ScriptedResponse({"prompt": bytes(request.body["tokens"]).decode()}),
    }
    assert split_completion(request_completion(response, routes).text).action == expected_action


def reject_unsupported_fields(request):
    if "max_tokens" in request.body:
        return make_error_response(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if request.body.get("temperature", 1) != 1:
        return make_error_response(400, "Unsupported value: 'temperature' must be the default (1) for this model.")
    return "Sound.\nScore: 5"


def test_rejected_fields_are_adapted_once(capsys):
    with LoopbackLlmServer(reject_unsupported_fields) as server:
        backend = create_backend(server)
        assert judge(backend, [("price: 1", "Up.", "Hold")] * 4) == [1.0] * 4
        server.requests.clear()
        collect_completions(backend, [PROMPT])
    assert [set(request.body) for request in server.requests] == [{"model", "messages", "max_completion_tokens"}]
    assert capsys.readouterr().err.count("rejects temperature=0") == 1


@pytest.mark.parametrize("config", [{"temperature": 0.7}, {"extra_body": {"temperature": 0.7}}])
def test_rejected_user_temperature_is_an_error(config):
    with LoopbackLlmServer(reject_unsupported_fields) as server, pytest.raises(UserError, match="--temperature"):
        collect_completions(create_backend(server, **config), [PROMPT])


def test_rejected_seed_and_system_role_are_removed():
    def respond_to_request(request):
        if "seed" in request.body:
            return ScriptedResponse(
                {"detail": [{"loc": ["body", "seed"], "msg": "Not permitted", "input": request.body}]}, 422
            )
        return (
            make_error_response(400, "System role not supported")
            if len(request.body["messages"]) > 1
            else HOLD_COMPLETION
        )

    with LoopbackLlmServer(respond_to_request) as server:
        assert collect_completions(create_backend(server, temperature=1), [PROMPT])[0].text == HOLD_COMPLETION
    assert (server.requests[-1].prompt, server.requests[-1].body["temperature"]) == ("You trade.\n\nDecide.", 1)


def test_azure_url_keeps_api_version_and_sends_api_key_header(monkeypatch):
    monkeypatch.setenv("AZURE_KEY", "made-up")
    with LoopbackLlmServer() as server:
        query = "/chat/completions?api-version=2025-04-01-preview"
        collect_completions(create_backend(server, query=query, api_key_env="AZURE_KEY"), [PROMPT])
    (request,) = server.requests
    assert request.path == "/v1/chat/completions?api-version=2025-04-01-preview"
    assert request.headers["api-key"] == "made-up"


@pytest.mark.parametrize("query", ["api-version=2024-10-21&api-key=made-up", "api-version=made-up"])
def test_invalid_query_error_omits_value(query):
    with pytest.raises(UserError, match="base_url") as error_info:
        EndpointConfig(base_url=f"http://127.0.0.1/v1?{query}")
    assert "made-up" not in str(error_info.value)


def test_judge_score_inside_open_think_is_not_read():
    with LoopbackLlmServer(lambda _: "<think>Perhaps\nScore: 5") as server:
        assert judge(create_backend(server), [("price: 1", "Up.", "Hold")]) == [None]
