"""The HTTP client of all collectors: rate limits, retries, deadlines, a call limit and a response cache.

A collector is a deterministic function of its responses. A restarted fetch therefore replays the cached responses,
continues where it stopped, and gives the same result as an uninterrupted fetch.
"""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from time import monotonic, sleep
from typing import Annotated, Any

import httpx
import pandas as pd
from pydantic import Field, field_validator
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt, stop_before_delay

from tradeground_base.config import OPERATIONAL, BaseConfig
from tradeground_base.errors import UserError
from tradeground_base.files import hash_json
from tradeground_base.progress import log_info
from tradeground_base.sqlite_cache import IN_MEMORY, CacheError, CacheSchema, SqliteCache
from tradeground_data.collectors.service import ConnectError, DataService, RetryableError

MAX_ATTEMPTS = 6
MAX_RESPONSE_BYTES = 256 << 20
READ_TIMEOUT_SECONDS = 60.0
_MIN_LOGGED_DELAY_SECONDS = 10
_CACHE_VERSION = 1
_CACHE_SCHEMA = CacheSchema("answers", key_column="question", value_column="answer")


class HttpConfig(BaseConfig):
    max_calls: Annotated[int, OPERATIONAL] = Field(10_000, ge=1)
    """The maximum number of HTTP calls per command. A fetch that is estimated to need more is rejected."""
    rates: Annotated[dict[str, float], OPERATIONAL] = Field({})
    """The rate limit of a service in calls per second, such as esplora=50 for your own node."""
    deadline: Annotated[float, OPERATIONAL] = Field(1000.0, gt=0)
    """The timeout in seconds of one call to a data service, including its retries."""

    @field_validator("rates")
    @classmethod
    def _validate_rates(cls, rates: dict[str, float]) -> dict[str, float]:
        for service_name, rate in rates.items():
            if rate <= 0:
                raise ValueError(f"a rate must be above zero (got {service_name}={rate:g})")
        return rates

    def get_rate(self, service: DataService) -> float:
        return self.rates.get(service.name, service.calls_per_second)


class ServiceUnavailableError(UserError):
    """A service still failed with a transient error after the last retry."""


class ResponseCache:
    """Parsed responses, as JSON values or bytes, by cache key. Each is written to disk before it is used."""

    def __init__(self, path: Path | str = IN_MEMORY) -> None:
        try:
            self._cache = SqliteCache(path, _CACHE_SCHEMA)
        except CacheError as error:
            raise UserError(f"{path} is damaged ({error.reason}). Delete it to restart the fetch.") from None

    def get_value(self, cache_key: object, default: Any = None) -> Any:
        return self._cache.get_value(hash_json([_CACHE_VERSION, cache_key]), default)

    def set_value(self, cache_key: object, value: Any) -> None:
        self._cache.write_entries({hash_json([_CACHE_VERSION, cache_key]): value})

    def __len__(self) -> int:
        return len(self._cache)

    def close(self) -> None:
        self._cache.close()


class HttpClient:
    def __init__(self, config: HttpConfig, response_cache: ResponseCache | None = None) -> None:
        self.config = config
        self.response_cache = ResponseCache() if response_cache is None else response_cache
        self.call_count = 0
        self._next_call_times: dict[str, float] = {}
        self._deadline = 0.0

    @staticmethod
    def get_current_time() -> pd.Timestamp:
        return pd.Timestamp.now("UTC")

    def request_path(
        self,
        service: DataService,
        path: str,
        parse_response: Callable[[httpx.Response], Any] | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        body: object = None,
        credentials: Mapping[str, Any] | None = None,
    ) -> Any:
        """Request `path` with caching and retries. Return the result of `parse_response`, by default the JSON body.

        `credentials` holds the `params` or `headers` that contain an API key. They are not part of the cache key.
        """
        credentials = credentials or {}
        query = {**(params or {}), **credentials.get("params", {})}
        headers = credentials.get("headers")
        parser = parse_response or service.parse_json

        def send_and_parse() -> Any:
            return parser(self.send_request(service, service.url + path, query, headers, body))

        return self.call_with_cache(service, [path, params, body], send_and_parse)

    def call_with_cache(self, service: DataService, cache_key: object, function: Callable[[], Any]) -> Any:
        """Return the value cached under `cache_key`, or else call `function` with retries and cache its result."""
        service_cache_key = [service.name, cache_key]
        missing = object()
        value = self.response_cache.get_value(service_cache_key, missing)
        if value is missing:
            value = self.call_with_retries(service, function)
            self.response_cache.set_value(service_cache_key, value)
        return value

    def call_with_retries(self, service: DataService, function: Callable[[], Any]) -> Any:
        """Call `function`, retrying on `RetryableError` with exponential backoff, within `config.deadline`."""

        def compute_delay(state: RetryCallState) -> float:
            retry_after = getattr(state.outcome and state.outcome.exception(), "retry_after", 0)
            return max(retry_after, 2 ** (state.attempt_number - 1))

        def log_and_sleep(seconds: float) -> None:
            if seconds >= _MIN_LOGGED_DELAY_SECONDS:
                log_info(f"Waiting {seconds:.0f} s for {service.name}.")
            sleep(seconds)

        self._deadline = monotonic() + self.config.deadline
        retrying = Retrying(
            sleep=log_and_sleep,
            stop=stop_after_attempt(MAX_ATTEMPTS) | stop_before_delay(self.config.deadline),
            wait=compute_delay,
            retry=retry_if_exception_type(RetryableError),
            reraise=True,
        )
        try:
            return retrying(function)
        except RetryableError as error:
            advice = "Check the network, or try again later."
            if error.retry_after:
                advice = f"Try again in {error.retry_after:.0f} s."
            raise ServiceUnavailableError(str(service.make_error("keeps failing", advice, error))) from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            advice = f"Its API may have changed, or {service.url_variable} names another service."
            raise service.make_error("sent a response in an unknown format", advice, repr(error)) from None

    def wait_for_rate_limit(self, service: DataService) -> float:
        """Count one call and sleep until the rate limit allows it. Return its read timeout in seconds."""
        if self.call_count >= self.config.max_calls:
            raise UserError(
                f"Stopped at --max-calls {self.call_count:,}. Repeat the command to resume, or raise --max-calls."
            )
        self.call_count += 1
        delay = self._next_call_times.get(service.name, 0) - monotonic()
        if delay > 0:
            sleep(delay)
            self._deadline += delay
        self._next_call_times[service.name] = monotonic() + 1 / self.config.get_rate(service)
        return min(READ_TIMEOUT_SECONDS, max(self._deadline - monotonic(), 0.001))

    def send_request(
        self,
        service: DataService,
        url: str,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        body: object = None,
    ) -> httpx.Response:
        """Send one request, without cache or retries. A request that may contain a key follows no redirect."""
        options: dict[str, Any] = {
            "params": params or None,
            "headers": headers,
            "json": body,
            "timeout": self.wait_for_rate_limit(service),
            "follow_redirects": not service.key_variable and body is None,
        }
        content = bytearray()
        try:
            with _get_httpx_client().stream("GET" if body is None else "POST", url, **options) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if monotonic() > self._deadline:
                        raise RetryableError(f"exceeded the --deadline of {self.config.deadline:g} s")
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise service.make_error(f"sent over {MAX_RESPONSE_BYTES >> 20} MiB", "Check its URL.")
        except httpx.InvalidURL:
            raise service.make_error("has an invalid URL", f"Check {service.url_variable}.") from None
        except httpx.RequestError as error:
            is_connect_error = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            error_class = ConnectError if is_connect_error else RetryableError
            raise error_class(f"{type(error).__name__}: {error}") from None
        response.headers.pop("content-encoding", None)  # `iter_bytes` has decompressed the content.
        return httpx.Response(response.status_code, headers=response.headers, content=bytes(content))


@cache
def _get_httpx_client() -> httpx.Client:
    logging.getLogger("httpx").setLevel(logging.WARNING)  # httpx logs each URL, and some URLs contain a key.
    return httpx.Client(headers={"User-Agent": "tradeground"})
