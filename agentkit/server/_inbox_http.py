"""What every request to the inbox goes through, and the files of its page."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from agentkit._errors import InvalidAnswerError, NotAllowedError, StaleAnswerError
from agentkit._text import MAX_ANSWER_BYTES, explain, shorten
from agentkit.server._request import read_body
from agentkit.server._wire import load_json

Body = TypeVar("Body", bound=BaseModel)

_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class InboxRoute(APIRoute):
    """Gives refusals their status, and responses their headers. A router takes no middleware."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                response = await handle(request)
            except NotAllowedError as error:
                response = _problem(403, str(error))
            except StaleAnswerError as error:
                response = _problem(409, str(error))
            except InvalidAnswerError as error:
                response = _problem(422, str(error), fields=error.fields)
            except RequestValidationError as error:
                response = _problem(422, explain(error))  # type: ignore[arg-type]
            response.headers.update(_HEADERS)
            return response

        return handler


def _problem(status: int, detail: str, **more: Any) -> Response:
    return JSONResponse({"detail": detail, **more}, status)


def refuse_other_sites(request: Request) -> None:
    """Even where the app's CORS settings, made for its chat page, would let one in."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        is_own = headers["sec-fetch-site"] in ("same-origin", "none")
    else:  # browsers send that header only over HTTPS and to localhost
        origin = headers.get("origin")
        is_own = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_own:
        raise NotAllowedError(
            "The inbox takes no requests from other sites. If this is its own page, have the "
            "proxy pass on the Host header."
        )


async def read_as(model: type[Body], request: Request) -> Body:
    """FastAPI would read a body of any size, and before it knows who is calling."""
    given = await run_in_threadpool(load_json, await read_body(request, MAX_ANSWER_BYTES))
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise HTTPException(422, shorten(explain(error).removeprefix(": "), 500)) from None


def body_in_openapi(model: type[BaseModel]) -> dict[str, Any]:
    content = {"application/json": {"schema": model.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


def page(request: Request, status: int) -> Response:
    """Its links are relative, so it works under any prefix and behind any proxy."""
    folder = quote(request.url.path.rpartition("/")[2], safe="") or "."
    html = (_PAGE / "inbox.html").read_text(encoding="utf-8")
    return HTMLResponse(html.replace("{folder}", folder), status)


def page_file(name: str) -> Response:
    for file in _PAGE.iterdir():
        if file.name == name and file.suffix in _MEDIA_TYPES:
            return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix])
    raise HTTPException(404, "The page has no such file.")
