"""The config of an OpenAI-compatible endpoint. Manifests store it, so it never contains an API key."""

import json
import os
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, HttpUrl, field_validator
from pydantic_core import from_json

from tradeground_base.config import OPERATIONAL, BaseConfig
from tradeground_base.errors import UserError

OPENAI_ORIGIN = "https://api.openai.com"
_PROVIDER_KEY_VARIABLES = {OPENAI_ORIGIN: "OPENAI_API_KEY", "https://api.deepseek.com": "DEEPSEEK_API_KEY"}
_RESERVED_FIELDS = {"model", "messages", "stream", "stop", "n", "max_tokens", "max_completion_tokens"}
_API_VERSION_QUERY = re.compile(r"api-version=(\d{4}-\d\d-\d\d(-preview)?|preview|latest|v?\d{1,2})")
_KEY_FIELD = re.compile(r'"[\w-]*(api.?key|authorization|password|secret)":', re.IGNORECASE)
_API_KEY_HINT = "Put the key in an environment variable, and give its name as --api-key-env."


class EndpointConfig(BaseConfig):
    heading = "OpenAI-compatible endpoint"

    base_url: str | None = None
    """The URL of an OpenAI-compatible server, such as http://localhost:8080/v1."""
    api_key_env: Annotated[str | None, OPERATIONAL] = None
    """The environment variable that holds the API key. Only OpenAI and DeepSeek have a default."""
    concurrency: Annotated[int, OPERATIONAL] = Field(16, ge=1, le=1000)
    """The maximum number of concurrent requests."""
    input_price: float = Field(0.0, ge=0)
    """The price per million prompt tokens."""
    cached_input_price: float | None = Field(None, ge=0)
    """The price per million prompt tokens that the server had cached. The default is input_price."""
    output_price: float = Field(0.0, ge=0)
    """The price per million completion tokens, including reasoning tokens."""
    context_length: Annotated[int | None, OPERATIONAL] = Field(None, ge=128)
    """The context length of the model in tokens. By default it is queried from the server."""
    timeout: Annotated[float, OPERATIONAL] = Field(600.0, gt=0)
    """The timeout of one call in seconds, including retries."""
    extra_body: dict[str, Any] = Field({})
    """Additional fields for each request body, as JSON. A null value removes a field."""

    # The validators raise UserError directly, as a ValidationError would print the value, which may be an API key.
    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        address, separator, query = url.partition("?")
        if set(address) & set("@#") or (separator and not _API_VERSION_QUERY.fullmatch(query)):
            raise UserError(f"base_url must not contain credentials or a query other than api-version. {_API_KEY_HINT}")
        try:
            address = str(HttpUrl(address))
        except ValueError:
            raise UserError("base_url must be a URL such as http://localhost:8080/v1.") from None
        return address.rstrip("/").removesuffix("/chat/completions") + separator + query

    @field_validator("api_key_env")
    @classmethod
    def _validate_api_key_env(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise UserError(f"api_key_env must be an uppercase variable name, not the key. {_API_KEY_HINT}")
        return name

    @field_validator("extra_body", mode="before")
    @classmethod
    def _parse_extra_body(cls, value: Any) -> dict[str, Any]:
        try:
            text = json.dumps(json.loads(value) if isinstance(value, str) else value, allow_nan=False)
            body = from_json(text)  # it rejects nesting that pydantic could not store
        except (ValueError, TypeError, RecursionError):
            text = ""
        if not text.startswith("{"):
            raise UserError('extra_body must be a JSON object, such as {"top_p": 0.9}.')
        if _KEY_FIELD.search(text):
            raise UserError(f"extra_body is stored with the run, so it must not contain a key. {_API_KEY_HINT}")
        if reserved_fields := sorted(_RESERVED_FIELDS & body.keys()):
            raise UserError(f"extra_body must not set {reserved_fields[0]!r}: that field is reserved.")
        return body

    @property
    def origin(self) -> str:
        parts = urlsplit(self.base_url or "")
        return f"{parts.scheme}://{parts.netloc}"

    @property
    def api_key_variable(self) -> str | None:
        return self.api_key_env or _PROVIDER_KEY_VARIABLES.get(self.origin)

    def read_api_key(self) -> str | None:
        if not self.api_key_variable:
            return None
        key = os.environ.get(self.api_key_variable, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise UserError(f"Set the environment variable {self.api_key_variable} to the key for {self.origin}.")
        return key

    def compute_cost(self, prompt_tokens: int, completion_tokens: int, cached_tokens: int = 0) -> float:
        """Return the cost of a call. `prompt_tokens` includes `cached_tokens`."""
        cached_price = self.input_price if self.cached_input_price is None else self.cached_input_price
        prompt_cost = (prompt_tokens - cached_tokens) * self.input_price + cached_tokens * cached_price
        return (prompt_cost + completion_tokens * self.output_price) / 1e6
