"""A stand-in for llama.cpp's server on loopback, for the manual's example."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == "/v1/completions" and all(isinstance(token, int) for token in request["prompt"])
        drawn = [{"id": token, "logprob": -1.0} for token in (33, 36, 36, 2)]  # SmolLM2's "144", and its end
        reply = {"choices": [{"logprobs": {"content": drawn}}], "usage": {"completion_tokens": len(drawn)}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@contextmanager
def completions_server():
    """Gives the server's base URL."""
    with HTTPServer(("127.0.0.1", 0), _Completions) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
