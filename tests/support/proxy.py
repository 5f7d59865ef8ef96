"""Sends each completion to a prefill server, and then with its KV to a decode server."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests


@contextmanager
def proxy(prefill_url, decode_url):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            first_token = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
            reply = requests.post(prefill_url + self.path, json=body | first_token, timeout=120)
            if reply.ok:
                body["kv_transfer_params"] = reply.json()["kv_transfer_params"]
                reply = requests.post(decode_url + self.path, json=body, timeout=120)
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(reply.content)

        def log_message(self, *args):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()
