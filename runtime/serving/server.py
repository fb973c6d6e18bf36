"""The HTTP server: its socket, the routes that every model has, and its start and end."""

import asyncio
import contextlib
import ctypes
import json
import re
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..bundle import Bundle
from ..errors import BundleError
from ..format import manifest
from . import kserve, openai
from .access import client_of, is_loopback
from .generations import Generations
from .inferences import Inferences
from .replies import EVENTS, Json, as_event, when_gone
from .requests import Refusal
from .service import Service
from .shutdown import Server
from .tls import Tls

_OPEN_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")  # a supervisor has no key
_TEXT_BODY_BYTES, _MOST_DEFAULT_BODY_BYTES = 2**20, 2**26
_AUDIO_BODY_BYTES = 25 * 2**20  # as OpenAI's
_KEEP_ALIVE_S = 75  # past the clients' own, so that none sends on a connection just as it is closed


@dataclass(frozen=True)
class ServerSettings:
    name: str
    api_keys: Sequence[str] = ()
    queue: int = 32
    max_body_bytes: int | None = None
    reuse: bool = True
    meter: str = "auto"
    tls: Tls | None = None


def name_of(folder: Path) -> str:
    """The model's, without its publisher or folder."""
    name = json.loads((folder / manifest.FILE).read_bytes()).get("model")
    return re.sub(r"[^\w.:-]", "-", str(name).rpartition("/")[2], flags=re.ASCII) or "model"


def serve(bundle: Bundle, host: str, port: int, settings: ServerSettings) -> None:
    """Until SIGINT or SIGTERM, after which requests under way have a few seconds to end."""
    with listen(host, port, settings.api_keys) as listener, server_for(bundle, settings) as server:
        _trim_heap()
        host, port, *_ = listener.getsockname()
        url = f"http{'s' * bool(settings.tls)}://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"serving {settings.name} at {url}{'/v1' * bundle.task.generates}", file=sys.stderr)
        # uvicorn raises the signal again once it has stopped, which would end the process uncleanly.
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run([listener])
    if bundle.watch.fault:
        raise bundle.watch.fault


def _trim_heap() -> None:
    """What loading has freed would stay with this thread, and the passes run in another."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)


def listen(host: str, port: int, keys: Sequence[str]) -> socket.socket:
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise BundleError("an API key is empty, or not fit for an HTTP header; use letters and digits")
    if not keys and not is_loopback(host):
        raise BundleError(f"--host {host}: others could reach it; give --api-key, or set QPLAN_API_KEY")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError, TypeError) as error:
        raise BundleError(f"{host}:{port}: {error}; choose another --host or --port") from error
    # Connections inherit it. Otherwise each streamed token could wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def server_for(bundle: Bundle, settings: ServerSettings) -> Iterator[uvicorn.Server]:
    """With the stages loaded."""
    with contextlib.ExitStack() as stack:
        name, queue, most = settings.name, settings.queue, settings.max_body_bytes
        energy = bundle.energy(settings.meter)
        if bundle.task.generates:
            task = bundle.language_model
            if not (task.takes_text or task.takes_audio):
                raise BundleError(
                    "OpenAI's API has no route for a model that takes neither text nor sound;"
                    " use `generate --input`, or `import run` in your own server"
                )
            _ = task.tokenizer  # every file is read by the time that it serves
            usual = _AUDIO_BODY_BYTES if task.takes_audio else _TEXT_BODY_BYTES
            generations = Generations(bundle, name, queue, most or usual, energy, settings.reuse)
            stack.callback(generations.close)
            app = _app(generations, openai.routes(generations), openai.error_body, settings.api_keys)
        else:
            usual = min(
                _TEXT_BODY_BYTES + kserve.largest_body_bytes(bundle.manifest), _MOST_DEFAULT_BODY_BYTES
            )
            inferences = Inferences(bundle, name, queue, most or usual, energy)
            app = _app(inferences, kserve.routes(inferences), kserve.error_body, settings.api_keys)
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "server_header": False}
        options["timeout_keep_alive"] = _KEEP_ALIVE_S
        if tls := settings.tls:
            options |= {"ssl_certfile": tls.certificate, "ssl_keyfile": tls.key}
        yield Server(uvicorn.Config(app, log_level="warning", **options), bundle.watch)


def _app(
    service: Service, routes: list[Route], error_body: Callable[[Refusal], object], keys: Sequence[str]
) -> ASGIApp:
    def refuse(refusal: Refusal) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
        return Json(error_body(refusal), refusal.status, headers)

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            known = ", ".join(route.path for route in routes)
            message = (
                f"{request.method} {request.scope['path'][:100]}: {error.detail}; the routes are {known}"
            )
            error = Refusal(error.status_code, message)
        if isinstance(error, ClientDisconnect):
            error = Refusal(499, "the client has left")
        return refuse(error if isinstance(error, Refusal) else Refusal(500, "the server failed; see its log"))

    async def health(_: Request) -> Response:
        fault = await service.fault()
        return Json({"status": "down" if fault else "ok"}, 503 if fault else 200)

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [*routes, Route("/health", health), Route("/metrics", metrics)]
    handled = (Refusal, HTTPException, ClientDisconnect, Exception)
    inner = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, on_error))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        started = unfinished = False

        async def counting(message: Message) -> None:
            nonlocal started, unfinished
            await send(message)
            if message["type"] == "http.response.start":
                service.metrics.responses.labels(message["status"]).inc()
                started = True
                unfinished = Headers(raw=message["headers"]).get("content-type", "").startswith(EVENTS)
            elif not message.get("more_body"):
                unfinished = False

        handler: ASGIApp = inner
        try:
            if scope["path"] not in _OPEN_PATHS:
                scope.setdefault("state", {})["client"] = client_of(Headers(scope=scope), keys)
        except Refusal as refusal:
            handler = refuse(refusal)
        try:
            await handler(scope, receive, counting)
        except asyncio.CancelledError:  # only the server's end does that
            why = service.bundle.watch.fault or "the server is shutting down; send the request again"
            ending = Refusal(503, str(why), "shutting_down")
            if not started:
                await refuse(ending)(scope, receive, counting)
            elif unfinished:
                await send({"type": "http.response.body", "body": as_event(error_body(ending)).encode()})
            else:  # its body waits for a client that does not read
                await when_gone(Request(scope, receive))

    return app
