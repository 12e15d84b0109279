"""Listen on a socket, and run the model and the HTTP server side by side."""

import socket
import threading

import uvicorn

from nemotron_h_vl.server.app import make_app
from nemotron_h_vl.server.engine import Engine
from nemotron_h_vl.server.jobs import JobQueue

SHUTDOWN_SECONDS = 2  # for clients that are still sending, or not reading
KEEP_ALIVE_SECONDS = 60  # longer than clients keep a connection, so that none is closed as they send on it


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"Cannot listen on port {port} of {host}: {error.strerror}. Change --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token could wait 40 ms for the next
    return listener


class Server:
    def __init__(self, engine: Engine, listener: socket.socket) -> None:
        self.listener = listener
        self.queue = JobQueue(engine.settings.max_queue)
        config = uvicorn.Config(
            make_app(engine, self.queue),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self.http = uvicorn.Server(config)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"

    def run(self) -> None:
        """Until `stop` or Ctrl-C.

        The model stays in the calling thread. There Ctrl-C interrupts it, and torch starts no second pool of threads,
        which would make OpenMP sleep between operations.
        """
        thread = threading.Thread(target=self._serve_http, name="http", daemon=True)
        thread.start()
        try:
            self.queue.run()
        finally:
            self.stop()
            self.http.should_exit = True
            thread.join()

    def stop(self) -> None:
        self.queue.close()

    def _serve_http(self) -> None:
        try:
            self.http.run([self.listener])
        finally:
            self.stop()
