"""Limits on a connection that has no request in flight, for which uvicorn has no setting."""

import asyncio
import selectors

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pcir_serving.monitoring import metrics

_MAX_HEAD_BYTES = 64 * 1024
_LAST_CALL_SECONDS = 2


class HeaderTimeout(HttpToolsProtocol):
    """Closes a connection on which no whole request head comes within the keep-alive timeout.

    That also ends the trickle of a body which was refused before it had arrived.
    """

    _timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # While a head is arriving.
    _is_stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Start the timer for the first request's head."""
        super().connection_made(transport)
        self._wait(self.config.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop the timer."""
        self._wait(None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Parse what came, and refuse a head that has grown too large."""
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                metrics.REJECTIONS.labels("large_headers").inc()
                self.send_400_response("The request's headers are too large.")

    def on_message_begin(self) -> None:
        """Start counting the head's bytes."""
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        """Stop the timer, since a body has limits of its own."""
        self._head_bytes = None
        self._wait(None)
        super().on_headers_complete()
        if self._is_stopping:
            super().shutdown()

    def on_response_complete(self) -> None:
        """Start the timer for the next request's head."""
        if not self.pipeline and not self.transport.is_closing():
            self._wait(self.config.timeout_keep_alive)
        super().on_response_complete()  # type: ignore[no-untyped-call, unused-ignore]

    def shutdown(self) -> None:
        """Give a caller that was just accepted time to send its request. uvicorn would hang up."""
        if self.cycle is None or self._head_bytes is not None:
            self._is_stopping = True
            if self._timer:
                self._wait(_LAST_CALL_SECONDS)
        else:
            super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """Do nothing: uvicorn's own timer stops at the first byte, and drops unread requests."""

    def _wait(self, seconds: float | None, *, is_last: bool = False) -> None:
        """Replace the timer, or with None just stop it."""
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._on_timeout, is_last) if seconds else None

    def _on_timeout(self, is_last: bool) -> None:
        """A request may have come during this turn of the loop, which is long under a flood."""
        if self._head_bytes is not None:
            metrics.REJECTIONS.labels("slow_headers").inc()
        elif not is_last and _has_unread_bytes(self.transport):
            return self._wait(_LAST_CALL_SECONDS, is_last=True)
        return self.transport.close()


def _has_unread_bytes(transport: asyncio.Transport) -> bool:
    if transport.is_closing():
        return False
    with selectors.DefaultSelector() as selector:
        selector.register(transport.get_extra_info("socket"), selectors.EVENT_READ)
        return bool(selector.select(0))
