"""ASGI middleware that keeps a connection open until the request body has arrived."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DRAIN_TIMEOUT_SECONDS = 30


class DrainRequestMiddleware:
    """Send an early response, such as a 413, immediately, and discard the remaining request body before completing it.

    Closing a socket with unread data resets the connection, so a client that is still sending loses the response.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            if has_unread_body and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, receive_message, send_message)
