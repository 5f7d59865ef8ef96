"""Sends each completion to a prefill server, and with its KV to a decode server."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests

_CALLBACK = "/blocks"


@contextmanager
def proxy(prefill_url, decode_url, is_layerwise=False):
    """Under a layerwise connector the decode side comes first, and calls back with its blocks."""
    waiting = {}

    def post(url, body, name, **transfer):
        body = body | {"kv_transfer_params": transfer}
        headers = {"X-Request-Id": name}
        return requests.post(f"{url}/v1/completions", json=body, headers=headers, timeout=120)

    def prefill(body, name, /, **transfer):
        body, transfer = body | {"max_tokens": 1}, transfer | {"do_remote_decode": True}
        return post(prefill_url, body, name, **transfer)

    def answer(path, body):
        if path == _CALLBACK:
            name = next(name for name in [*waiting] if name in body["request_id"])
            return prefill(waiting.pop(name), name, **body)
        name = uuid.uuid4().hex
        if is_layerwise:
            waiting[name] = body
            return post(decode_url, body, name, do_remote_prefill=True, metaserver=url + _CALLBACK)
        if not (reply := prefill(body, name)).ok:
            return reply
        return post(decode_url, body, name, **reply.json()["kv_transfer_params"])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = answer(self.path, body)
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

        def log_message(self, *args):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Handler) as listener:
        url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield url
        finally:
            listener.shutdown()
