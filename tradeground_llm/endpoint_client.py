"""The HTTP client of one endpoint: authentication, timeouts, retries and error messages."""

import asyncio
import re
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from threading import Thread
from typing import Any
from urllib.parse import parse_qsl
from weakref import finalize

import openai

from tradeground_base.errors import UserError
from tradeground_llm.endpoint_config import EndpointConfig

# The openai package honors Retry-After, and otherwise backs off exponentially from 0.5 s.
MAX_RETRIES = 5
_MAX_DETAIL_CHARS = 300
_ALLOWED_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length"}
_CONTEXT_LENGTH_ERROR = re.compile(r"context.(length|size|window)|max.model.len|prompt is too long", re.IGNORECASE)
_HINTS_BY_STATUS = {
    402: "Add credit to the account.",
    404: "Check the model's name and --base-url, which often ends in /v1.",
    429: "Check the account's quota, or lower --concurrency.",
}


class EndpointClient:
    """Runs requests on an event loop in a background thread, where a timeout can cancel a slow response."""

    def __init__(self, config: EndpointConfig) -> None:
        self.config = config
        api_key = config.read_api_key()
        self._api_key = api_key
        base_url, _, query = (config.base_url or "").partition("?")
        is_azure = bool(query) or config.origin.endswith(".azure.com")

        async def set_headers(request: Any) -> None:
            # The openai package adds platform details, and OpenAI account details from the environment.
            for name in set(request.headers) - _ALLOWED_HEADERS:
                del request.headers[name]
            request.headers["user-agent"] = "tradeground"
            if api_key:
                request.headers["authorization"] = f"Bearer {api_key}"
            if api_key and is_azure:
                request.headers["api-key"] = api_key

        self.api = openai.AsyncOpenAI(
            base_url=base_url,
            default_query=dict(parse_qsl(query)),
            api_key="replaced",
            max_retries=MAX_RETRIES,
            timeout=openai.Timeout(None, connect=10),
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False, event_hooks={"request": [set_headers]}),
        )
        self._loop = asyncio.new_event_loop()
        Thread(target=_run_event_loop, args=(self._loop, self.api), daemon=True).start()
        finalize(self, self._loop.call_soon_threadsafe, self._loop.stop).atexit = False

    def submit_coroutine[ResultT](self, coroutine: Coroutine[Any, Any, ResultT]) -> Future[ResultT]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    @asynccontextmanager
    async def guard_requests(self) -> AsyncIterator[None]:
        """Apply the timeout to the enclosed requests, and convert their failures to a UserError."""
        try:
            async with asyncio.timeout(self.config.timeout):
                yield
        except TimeoutError:
            raise self.make_error(
                f"sent no response in {self.config.timeout:g} s", "Raise --timeout or lower --concurrency."
            ) from None
        except openai.APIConnectionError as error:
            raise self.make_error(
                "cannot be reached", "Check --base-url and that the server is up.", str(error.__cause__ or "")
            ) from None
        except openai.APIStatusError as error:
            raise self._make_status_error(error) from None

    def make_error(self, summary: str, hint: str, detail: str = "") -> UserError:
        """Return an error that quotes `detail` on one line, without the API key or control characters."""
        if self._api_key:
            detail = detail.replace(self._api_key, "[key]")
        detail = "".join(character if character.isprintable() else " " for character in detail)
        detail = " ".join(detail.split())[:_MAX_DETAIL_CHARS]
        quoted_detail = f" ({detail})" if detail else ""
        return UserError(f"{self.config.base_url} {summary}{quoted_detail}. {hint}")

    def _make_status_error(self, error: openai.APIStatusError) -> UserError:
        status = error.status_code
        body = error.body
        summary = f"answered {status}"
        detail = str((body.get("message", body) if isinstance(body, dict) else body) or "")
        if status in (401, 403):  # the response body may quote a part of the key
            if variable := self.config.api_key_variable:
                return self.make_error(summary, f"Check the key in {variable}.")
            return self.make_error(summary, "No key was sent: name the variable that holds it with --api-key-env.")
        if status < 400:
            hint = "Redirects are not followed: give the final URL as --base-url."
        elif _CONTEXT_LENGTH_ERROR.search(str(body)):
            hint = "Lower --max-new-tokens, --history or --stream-tokens, or give the server more context."
        elif status >= 500:
            hint = "Try again later."
        else:
            hint = _HINTS_BY_STATUS.get(status, "Check --max-new-tokens, --temperature, --grammar and --extra-body.")
        return self.make_error(summary, hint, detail)


def _run_event_loop(loop: asyncio.AbstractEventLoop, api: openai.AsyncOpenAI) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        runner.run(api.close())
