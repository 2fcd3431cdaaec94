"""The HTTP interface: its routes, its limits and who may use it. `openapi.json` describes it."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from importlib import resources
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from czsl_core.errors import CzslError, ImageError, first_line
from czsl_core.images.decoding import ImageFile
from czsl_core.io.schema import to_json
from czsl_core.limits import MAX_REQUEST_BOXES, MAX_REQUEST_BYTES, MAX_WAITING_REQUESTS
from czsl_core.log import log
from czsl_core.types import Array
from czsl_runtime.objects.box_files import parse_boxes
from czsl_runtime.server import TOKEN_VARIABLE
from czsl_runtime.server.metrics import Metrics
from czsl_runtime.server.reloading import Reloader
from czsl_runtime.server.worker import Worker

_Endpoint = Callable[[Request], Awaitable[Response]]

_BODY_SECONDS = 30
_MAX_BOXES_BYTES = 1_000_000
_MAX_NAME_LENGTH = 255
_UNNAMED = "request"
_USAGE = "Send one image as the body or as a form's file, and at most `boxes` beside it."


def create_app(worker: Worker, reloader: Reloader, token: str | None) -> Starlette:
    """Route requests to a running worker. With no `token`, only programs on this machine may call."""
    service = _Service(worker, reloader)

    def route(path: str, endpoint: _Endpoint, method: str = "GET") -> Route:
        async def guarded(request: Request) -> Response:
            _check_caller(request, token)
            return await endpoint(request)

        return Route(path, guarded, methods=[method])

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if request.scope["path"] == "/predict":
            service.metrics.count_failure(error.status_code)
        return Response(to_json({"error": error.detail}), error.status_code, error.headers, "application/json")

    routes = [
        route("/predict", service.predict, "POST"),
        route("/health", service.health),
        route("/metrics", service.scrape),
        route("/openapi.json", service.describe),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: refuse})


class _Service:
    def __init__(self, worker: Worker, reloader: Reloader) -> None:
        self.metrics = Metrics(worker, reloader)
        self.metrics.waiting.set_function(lambda: self._waiting)
        self._worker = worker
        self._reloader = reloader
        self._waiting = 0

    async def predict(self, request: Request) -> Response:
        start = time.perf_counter()
        _check_size(int(request.headers.get("content-length", 0)))
        if self._waiting >= MAX_WAITING_REQUESTS:
            raise HTTPException(503, f"{MAX_WAITING_REQUESTS} requests are waiting. Try again.", {"Retry-After": "1"})
        self._waiting += 1
        try:
            image, boxes = await _read_request(request)
            answers = await asyncio.wrap_future(self._worker.submit(image, boxes))
        except ImageError as error:
            raise HTTPException(400, str(error)) from None
        except CzslError as error:
            log.warning("A request failed: %s.", first_line(error))
            raise HTTPException(500, str(error)) from None
        finally:
            self._waiting -= 1
        self.metrics.count_answers(answers, time.perf_counter() - start)
        records = [{"image": image.name, **answer.to_dict()} for answer in answers]
        has_objects = boxes is not None or self._worker.settings.find is not None
        return _json(records if has_objects else records[0])

    async def health(self, _: Request) -> Response:
        predictor = self._worker.model.predictor
        state = {"model": predictor.model, "backend": predictor.backend, "drift": predictor.drift}
        return _json({"status": "ok", **state, "reload_error": self._reloader.error})

    async def scrape(self, _: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def describe(self, _: Request) -> Response:
        description = resources.files(__package__).joinpath("openapi.json").read_bytes()
        return Response(description, media_type="application/json")


def _json(content: object) -> Response:
    return Response(to_json(content) + "\n", media_type="application/json")


def _check_caller(request: Request, token: str | None) -> None:
    if token is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), token.encode()):
            raise HTTPException(401, "Send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
    # A web page can make a browser call loopback, but not hide its own name.
    elif not all(map(_is_local, (f"//{request.headers.get('host', '[::1]')}", *request.headers.getlist("origin")))):
        raise HTTPException(403, f"Call this server as localhost, or start it with a token in {TOKEN_VARIABLE}.")


def _is_local(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"A request may have {MAX_REQUEST_BYTES / 1e6:.0f} MB. Send a JPEG, or scale it down.")


async def _read_request(request: Request) -> tuple[ImageFile, Array | None]:
    try:
        body = await asyncio.wait_for(_read_body(request), _BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    fields: list[tuple[str, str | ImageFile]] = [*request.query_params.multi_items()]
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        fields += await _read_form(request, body)
    else:
        fields.append(("image", ImageFile(_UNNAMED, body)))

    boxes = [value for name, value in fields if name == "boxes"]
    match [value for name, value in fields if name != "boxes"]:
        case [ImageFile() as image] if image.data and len(boxes) <= 1:
            return image, _read_boxes(*boxes) if boxes else None
    raise HTTPException(400, _USAGE)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


async def _read_form(request: Request, body: bytes) -> list[tuple[str, str | ImageFile]]:
    async def chunks() -> AsyncGenerator[bytes, None]:
        yield body

    try:
        form = await MultiPartParser(request.headers, chunks(), max_files=2, max_fields=2).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise HTTPException(400, f"The form cannot be read ({first_line(error)}). {_USAGE}") from None
    fields: list[tuple[str, str | ImageFile]] = []
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            fields.append((name, ImageFile((value.filename or _UNNAMED)[:_MAX_NAME_LENGTH], await value.read())))
        else:
            fields.append((name, value))
    await form.close()
    return fields


def _read_boxes(field: str | ImageFile) -> Array:
    text = field if isinstance(field, str) else field.data.decode("utf-8-sig", errors="replace")
    too_many = HTTPException(413, f"A request may have {MAX_REQUEST_BOXES} boxes, in at most 1 MB.")
    if len(text) > _MAX_BOXES_BYTES:
        raise too_many
    try:
        boxes = parse_boxes(text, "`boxes`")
    except CzslError as error:
        raise HTTPException(400, str(error)) from None
    if len(boxes) > MAX_REQUEST_BOXES:
        raise too_many
    return boxes
