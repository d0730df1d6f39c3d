"""A scripted OpenAI-compatible server on 127.0.0.1, for benchmarks and tests."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from typing import Any, Self

HOLD_COMPLETION = "<thinking>Nothing to do.</thinking>\n<action>Hold</action>"
_BLANK_LINE_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class RecordedRequest:
    path: str
    headers: dict[str, str]
    """Names are in lower case."""
    body: dict[str, Any]

    @property
    def prompt(self) -> str:
        """The last message."""
        return str(self.body["messages"][-1]["content"])


@dataclass(frozen=True)
class ScriptedResponse:
    body: Any
    """Sent as JSON, unless it is bytes. None drops the connection."""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    blank_line_count: int = 0
    """The number of blank lines that are sent slowly before the body, as DeepSeek does under load."""


def make_completion_response(
    text: str | None, finish_reason: str = "stop", usage: Mapping[str, Any] | None = None, **message: Any
) -> ScriptedResponse:
    choice = {"finish_reason": finish_reason, "message": {"role": "assistant", "content": text, **message}}
    usage = {"prompt_tokens": 100, "completion_tokens": 20} if usage is None else usage
    return ScriptedResponse({"choices": [{"index": 0, **choice}], "usage": usage})


def make_error_response(status: int, message: str = "Refused.", retry_after: float = 0.001) -> ScriptedResponse:
    return ScriptedResponse({"error": {"message": message}}, status, {"Retry-After": str(retry_after)})


class LoopbackLlmServer(ThreadingHTTPServer):
    """A context manager that serves chat completions at `url`.

    `respond` handles each chat request after `delay_seconds`. If it returns a string, the reported usage is 100 prompt
    tokens and 20 completion tokens. `routes` maps other paths to handlers. `requests` records the chat requests.
    """

    request_queue_size = 1024

    def __init__(
        self,
        respond: Callable[[RecordedRequest], str | ScriptedResponse] = lambda _: HOLD_COMPLETION,
        delay_seconds: float = 0.0,
        routes: Mapping[str, Callable[[RecordedRequest], ScriptedResponse]] | None = None,
    ) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.reply = respond
        self.delay_seconds = delay_seconds
        self.routes = routes or {}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests: list[RecordedRequest] = []
        self.max_concurrent_requests = 0
        self._active_request_count = 0
        self.is_running = True
        self._lock = Lock()

    def __enter__(self) -> Self:
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_running = False
        self.shutdown()
        self.server_close()

    def route_request(self, request: RecordedRequest) -> ScriptedResponse:
        if not self.is_running:  # connections that were kept alive outlast the listening socket
            return ScriptedResponse(None)
        path = request.path.partition("?")[0]
        if path != "/v1/chat/completions":
            return self.routes.get(path, lambda _: make_error_response(404, "No such path."))(request)
        with self._lock:
            self.requests.append(request)
            self._active_request_count += 1
            self.max_concurrent_requests = max(self.max_concurrent_requests, self._active_request_count)
        time.sleep(self.delay_seconds)
        response = self.reply(request)
        with self._lock:
            self._active_request_count -= 1
        return make_completion_response(response) if isinstance(response, str) else response


class _RequestHandler(BaseHTTPRequestHandler):
    server: LoopbackLlmServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # clients disconnect on timeout, or are killed
            super().handle()

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        request_body = self.rfile.read(int(headers.get("content-length", 0)))
        response = self.server.route_request(RecordedRequest(self.path, headers, json.loads(request_body or "{}")))
        if response.body is None:
            self.close_connection = True
            return
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        default_headers = {"Content-Type": "application/json", "Content-Length": response.blank_line_count + len(body)}
        for name, value in {**default_headers, **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        for _ in range(response.blank_line_count):
            self.wfile.write(b"\n")
            time.sleep(_BLANK_LINE_INTERVAL_SECONDS)
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are recorded, not printed."""
