"""The server's routes, and the HTTP status of each kind of error."""

import asyncio
import json
import sys
import traceback
import warnings

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.requests import ClientDisconnect

from stackrun import __version__, limits
from stackrun.config.names import parse_finite_float
from stackrun.deployment.serving import openapi
from stackrun.deployment.serving.middleware import DrainRequestMiddleware
from stackrun.deployment.serving.service import MalformedBodyError, Service
from stackrun.errors import InputError

_JSON = "application/json"


def make_app(service: Service) -> FastAPI:
    # FastAPIOffline bundles the scripts of /docs, so that page works offline.
    with warnings.catch_warnings(action="ignore"):  # it passes parameters that FastAPI has deprecated
        app = FastAPIOffline(
            title="stackrun",
            description=openapi.describe_service(service.predictor),
            version=__version__,
            redoc_url=None,
            swagger_ui_parameters={"docExpansion": "full", "tryItOutEnabled": True, "validatorUrl": None},
        )
    app.add_middleware(DrainRequestMiddleware)

    operation = openapi.describe_operation(service.predictor, service.needs_ids)

    # The body is parsed without pydantic, which would apply its own type conversions.
    @app.post("/predict", summary="Predict records", openapi_extra=operation)
    async def predict(request: Request) -> Response:
        try:
            if (body := await _read_limited_body(request)) is None:
                return _build_error_response(
                    413, f"The body is larger than {limits.REQUEST_BYTES // 10**6} MB. Send fewer records."
                )
            future = service.executor.submit(service.handle_request, body, _parse_interval_level(request))
            return Response(await asyncio.wrap_future(future), media_type=_JSON)
        except ClientDisconnect:
            return _build_error_response(400, "The request body is incomplete.")
        except InputError as error:
            location = getattr(error, "row", None), getattr(error, "column", None)
            return _build_error_response(400 if isinstance(error, MalformedBodyError) else 422, str(error), *location)
        except Exception as error:  # a user's model can raise anything
            traceback.print_exc(file=sys.stderr)
            return _build_error_response(
                500, f"Predicting failed with {type(error).__name__}. The server's log has the details."
            )

    @app.get("/health", summary="Describe the served model", name="health")
    async def get_health() -> dict[str, str]:
        return service.get_health()

    return app


def _parse_interval_level(request: Request) -> float | None:
    """Return the value of the query parameter `interval`. Raise InputError for any other query parameter."""
    for name in request.query_params:
        if name != "interval":
            raise InputError(f"Unknown query parameter {name!r:.60}. /predict accepts only 'interval'.")
    if not (values := request.query_params.getlist("interval")):
        return None
    if len(values) > 1 or (level := parse_finite_float(values[0])) is None:
        raise InputError(
            f"The query parameter 'interval' must be one number, such as 0.9, not {', '.join(values)!r:.60}."
        )
    return level


async def _read_limited_body(request: Request) -> bytes | None:
    """Return None as soon as the body exceeds the limit. A chunked body does not declare its length."""
    if int(request.headers.get("content-length", 0)) > limits.REQUEST_BYTES:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.REQUEST_BYTES:
            return None
    return bytes(body)


def _build_error_response(status: int, detail: str, row: int | None = None, column: str | None = None) -> Response:
    return Response(json.dumps({"detail": detail, "row": row, "column": column}), status, media_type=_JSON)
