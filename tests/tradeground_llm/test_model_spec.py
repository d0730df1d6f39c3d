import pytest

from tradeground.agent_specs import resolve_agent
from tradeground.config import RunConfig
from tradeground.llm_agents import create_backend
from tradeground_base.errors import UserError
from tradeground_base.files import hash_files
from tradeground_llm.backend import GenerationConfig
from tradeground_llm.endpoint_config import EndpointConfig
from tradeground_llm.model_spec import (
    BACKENDS,
    BackendRegistration,
    ModelSpec,
    describe_spec_formats,
    validate_max_cost,
)

URL = "http://localhost:8080/v1"


@pytest.mark.parametrize("spec", ["cash", "llm", "llm:", "classifier:finbert", "agent.py:Agent"])
def test_parse_spec_returns_none_for_other_specs(spec):
    assert ModelSpec.parse_spec(spec) is None


def test_remote_model_is_identified_by_name_and_server():
    model = ModelSpec.parse_spec("openai:qwen/qwen3:8b")
    endpoint = EndpointConfig(base_url=URL, extra_body={"top_p": 0.9})
    assert model.display_name == "qwen/qwen3:8b"
    assert model.compute_content_hash() == "openai:qwen/qwen3:8b"
    assert model.compute_cache_identity(endpoint) == ["openai", ["qwen/qwen3:8b", URL, {"top_p": 0.9}]]
    assert model.get_server_identity(endpoint) == [URL]


@pytest.mark.parametrize("kind", ["llm", "vllm"])
def test_local_model_is_identified_by_its_files(tmp_path, kind):
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(b"weights")
    expected_hash = hash_files([weights_path])
    model = ModelSpec(kind, str(tmp_path))
    assert model.compute_content_hash() == f"{kind}:{expected_hash}"
    assert model.compute_cache_identity(EndpointConfig(base_url=URL)) == [kind, expected_hash]
    assert model.get_server_identity(EndpointConfig(base_url=URL)) == []


def test_max_cost_requires_a_remote_model_with_prices():
    validate_max_cost(1, ModelSpec("openai", "model"), EndpointConfig(input_price=1))
    for model, input_price in [(ModelSpec("openai", "model"), 0), (ModelSpec("llm", "model"), 1), (None, 1)]:
        with pytest.raises(UserError, match="--max-cost"):
            validate_max_cost(1, model, EndpointConfig(input_price=input_price))


def test_one_registration_adds_a_backend(monkeypatch):
    monkeypatch.setitem(BACKENDS, "custom", BackendRegistration(lambda *arguments: arguments, is_remote=True))
    config = RunConfig(market="sim:easy", agent="custom:model", temperature=0.5, base_url=URL)
    agent = resolve_agent(config)
    assert agent.content_hash == "custom:model"
    assert create_backend(agent.model, config) == (
        "model",
        GenerationConfig(temperature=0.5),
        EndpointConfig(base_url=URL),
    )
    assert describe_spec_formats().endswith("openai:MODEL or custom:MODEL")
