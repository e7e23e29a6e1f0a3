"""A client's connection, read against deadlines, and never waited for on a thread until a whole head has come."""

import resource
import socket
import ssl
import struct
import time
from contextlib import suppress
from typing import Any

from gunicorn.http.body import ChunkedReader
from gunicorn.http.errors import LimitRequestHeaders, NoMoreData
from gunicorn.http.unreader import SocketUnreader
from gunicorn.workers.gthread import TConn

MAX_HEAD_BYTES = 1 << 16
_SLOWEST_BODY_BYTES_PER_SECOND = 1 << 14
_MOST_UNSENT_BYTES = 1 << 16
_OWN_FILES = 256  # for the queues to workers, metrics, keys' limits and whatever is opened for a moment


def most_connections() -> int:
    """As many as fit this process's limit on open files."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit - min(_OWN_FILES, limit // 3)


class Connection(TConn):  # type: ignore[misc]
    waiting_since: float | None = None  # for the head that is due, or for the client to close
    is_closing = False  # the reply is out, and what the client still sends is thrown away

    def __init__(self, config: Any, client: socket.socket, peer: Any, server: Any, stall_timeout: float) -> None:
        super().__init__(config, client, peer, server)
        self.data_ready = True  # it gets a thread only once it is readable
        self._stall_timeout = stall_timeout
        self._reader: Reader | None = None  # for HTTP/1, from the first byte on

    @property
    def awaits_head(self) -> bool:
        return self._reader is not None and self._reader.awaits_head

    def init(self) -> None:
        if not self.initialized:
            self._bound_stalls()
            super().init()
            if not self.is_http2:
                received = self.parser.unreader.take_buffered()
                self.parser.unreader = self._reader = Reader(self.sock, self._stall_timeout, received)
        if self._reader:
            self._reader.begin_head()

    def begin_body(self, request: Any) -> None:
        assert self._reader
        reader, body, must_close = self._reader, request.body.reader, request.should_close()
        reader.begin_body()
        self.waiting_since = None
        # To keep the connection after a refusal, gunicorn would wait on this thread for the rest of the body.
        request.should_close = lambda: must_close or not reader.has_received(body)

    def _bound_stalls(self) -> None:
        """A client that stops reading would otherwise hold a thread and a job, and so would a TLS handshake."""
        seconds, fraction = divmod(self._stall_timeout, 1)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            self.sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(fraction * 1e6)))
        if self.sock.family != socket.AF_UNIX:  # or the kernel would take megabytes of tokens before a write blocked
            self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)


class Reader(SocketUnreader):  # type: ignore[misc]
    """Where gunicorn's parser gets its bytes. A head that is not all there is put back, to be parsed again later."""

    def __init__(self, client: socket.socket, stall_timeout: float, received: bytes) -> None:
        super().__init__(client)
        self.awaits_head = False
        self._stall_timeout = stall_timeout
        self._head: bytes | None = received  # all that the parser has been given, while it reads a head
        self._body_deadline, self._has_ended = 0.0, False
        self._is_plain = not isinstance(client, ssl.SSLSocket)

    def begin_head(self) -> None:
        if self._head is None:
            self._head = self.buf.getvalue()  # what came behind the last request
        else:
            self.unread(self._head)
        self.awaits_head = False

    def begin_body(self) -> None:
        self._head, self._body_deadline = None, time.monotonic() + self._stall_timeout

    def has_received(self, body: Any) -> bool:
        if isinstance(body, ChunkedReader):
            return body.parser is None
        return not self._has_ended and (not body.length or body.length <= len(self.buf.getvalue()))

    def chunk(self, size_hint: int | None = None) -> bytes:
        if self._head is None:
            size = min(max(size_hint or 0, self.mxchunk), self.max_body_chunk)
            data = self._receive(size, min(self._body_deadline - time.monotonic(), self._stall_timeout))
            self._body_deadline += len(data) / _SLOWEST_BODY_BYTES_PER_SECOND
            self._has_ended = not data
            return data
        if len(self._head) >= MAX_HEAD_BYTES:
            raise LimitRequestHeaders(f"over the limit of {MAX_HEAD_BYTES} bytes")
        try:
            data = self._receive(self.mxchunk, 0)
        except TimeoutError:
            self.awaits_head = True
            raise NoMoreData from None  # at which gunicorn lets go without a word
        self._head += data
        return data

    def _receive(self, size: int, seconds: float) -> bytes:
        client: socket.socket = self.sock
        with suppress(BlockingIOError, ssl.SSLWantReadError):
            if self._is_plain:  # one system call, where a timeout takes four
                with suppress(BlockingIOError):
                    return client.recv(size, socket.MSG_DONTWAIT)
            client.settimeout(max(seconds, 0))
            try:
                return client.recv(size)
            finally:
                client.settimeout(None)
        raise TimeoutError
