"""An external data service: its URL, its API key and its HTTP errors. Keys are redacted from all messages."""

import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx

from tradeground_base.errors import UserError
from tradeground_base.progress import replace_control_characters

_MIN_SECRET_CHARS = 8
_MAX_DETAIL_CHARS = 200
_BLOCKED_REGION_ADVICE = "It does not serve this region or network. Fetch from elsewhere, or use another source."


class RetryableError(Exception):
    """A transient failure. `retry_after` is the delay in seconds that the service requested, or 0."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ConnectError(RetryableError):
    """No connection was made, so the service cannot have charged for the call."""


@dataclass(frozen=True)
class DataService:
    name: str
    default_url: str
    calls_per_second: float
    key_variable: str | None = None
    """The environment variable that holds the API key, if the service requires one."""
    blocked_advice: str = _BLOCKED_REGION_ADVICE

    @property
    def url_variable(self) -> str:
        return f"TRADEGROUND_{self.name.upper().replace('-', '_')}_URL"

    @property
    def override_url(self) -> str | None:
        """The value of `url_variable`. It is not a config field, because a provider's URL often contains a key."""
        url = os.environ.get(self.url_variable, "").strip().rstrip("/")
        if url and not re.fullmatch(r"https?://[!-~]+", url):
            raise UserError(f"{self.url_variable} must be a URL that starts with https:// or http://.")
        return url or None

    @property
    def url(self) -> str:
        if url := self.override_url or self.default_url:
            return url
        raise UserError(f"Set the environment variable {self.url_variable} to the URL of your {self.name} node.")

    def apply_override_url(self, url: str) -> str:
        """Replace the scheme and host of `url`, which a library or the user chose, with `override_url` if it is set."""
        return self.override_url + re.sub(r"^\w+://[^/?]*", "", url) if self.override_url else url

    @property
    def api_key(self) -> str:
        key = os.environ.get(self.key_variable or "", "").strip()
        if self.key_variable and not re.fullmatch(r"[!-~]+", key):
            raise UserError(f"{self.name} requires an API key. Obtain one, and set the variable {self.key_variable}.")
        return key

    def validate_access(self) -> None:
        """Raise if the URL or the API key is missing."""
        _ = (self.url, self.api_key)

    def make_error(self, problem: str, advice: str, detail: object = "") -> UserError:
        """Return the error "NAME PROBLEM (DETAIL). ADVICE", with `detail` redacted and truncated."""
        detail_text = " ".join(replace_control_characters(self.redact_secrets(str(detail))).split())[:_MAX_DETAIL_CHARS]
        detail_suffix = f" ({detail_text})" if detail_text else ""
        return UserError(f"{self.name} {problem}{detail_suffix}. {advice}")

    def redact_secrets(self, text: str) -> str:
        """Replace the API key and all long URL components, as services echo keys and libraries quote URLs."""
        urls = map(urlsplit, (self.override_url or "", self.default_url))
        components = re.split(r"[/&=]", "/".join(f"{url.path}/{url.query}/{url.password or ''}" for url in urls))
        long_components = [component for component in components if len(component) >= _MIN_SECRET_CHARS]
        for secret in filter(None, [self.api_key, *long_components]):
            text = text.replace(secret, "[key]")
        return text

    def raise_for_status(self, status: int, headers: Mapping[str, str], body: str) -> None:
        """Raise `RetryableError` for a transient HTTP `status`, and `UserError` for any other from 300 up."""
        problem = f"returned HTTP {status}"
        if status in (408, 429) or status >= 500:
            raise RetryableError(problem, _parse_retry_after(headers) if status in (429, 503) else 0.0)
        if status == 418:
            advice = f"Wait {_parse_retry_after(headers):.0f} s, and lower --rate."
            raise self.make_error("has banned this IP address for exceeding its rate limit", advice)
        if status in (401, 402, 403) and self.key_variable:
            raise self.make_error(problem, f"Check the key in {self.key_variable}, its plan and its credit.", body)
        if status in (403, 451):
            raise self.make_error(problem, self.blocked_advice)
        if status >= 300:
            raise self.make_error(problem, f"Check the source's name, and {self.url_variable} if it is set.", body)

    def read_content(self, response: httpx.Response) -> bytes:
        if not response.is_success:
            self.raise_for_status(response.status_code, response.headers, response.text)
        return response.content

    def parse_json(self, response: httpx.Response) -> Any:
        try:
            return json.loads(self.read_content(response))
        except ValueError:
            raise RetryableError("the response is not JSON") from None


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds that `headers` request, or 0."""
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return float(seconds)
    reset_time = headers.get("x-rate-limit-reset", "")  # X sends a Unix time instead of a delay.
    return max(float(reset_time) - time.time() + 1, 0.0) if reset_time.isdecimal() else 0.0
