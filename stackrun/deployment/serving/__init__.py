"""Serve a run over HTTP. It needs the extra `serve`."""

import sys

from stackrun import runs
from stackrun.core.extras import import_extra
from stackrun.inference.predictor import Predictor


def serve(predictor: Predictor, host: str, port: int) -> None:
    """Block until Ctrl-C or SIGTERM, and then until the pending requests are complete."""
    runs.reject_format_1(predictor.report, "`stackrun serve`")
    import_extra("serve", ("fastapi", "fastapi-offline", "uvicorn"), "serving")
    from stackrun.deployment.serving import server
    from stackrun.deployment.serving.app import make_app
    from stackrun.deployment.serving.service import Service

    with server.bind_socket(host, port) as listener, Service(predictor) as service:
        address = server.format_url(listener)
        lines = [
            service.engine.description,
            *(f"Warning: {notice}" for notice in predictor.get_run_notices()),
            *server.list_exposure_warnings(listener),
            f"Serving {predictor.result['name']} at {address}. Try it at {address}/docs, and stop it with Ctrl-C.",
        ]
        server.run_until_stopped(
            make_app(service), listener, lambda: print(*lines, sep="\n", file=sys.stderr, flush=True)
        )
