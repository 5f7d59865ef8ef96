"""An HTTP server that misbehaves on cue, for the tools' handling of errors."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

PER_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"


def metrics_text(drafts, per_position, tokens=0, engine=0, drafted=None):
    labels = f'engine="{engine}",model_name="m"'
    drafted = drafts * len(per_position) if drafted is None else drafted
    totals = {"drafts": drafts, "draft_tokens": drafted, "accepted_tokens": sum(per_position)}
    return "".join(
        [
            "# TYPE vllm:spec_decode_num_drafts_total counter\n",
            *(
                f"vllm:spec_decode_num_{name}_total{{{labels}}} {count:.1f}\n"
                for name, count in totals.items()
            ),
            f"vllm:spec_decode_num_drafts_created{{{labels}}} 1.7e+09\n",
            *(
                f'{PER_POSITION}{{{labels},position="{place}"}} {count}\n'
                for place, count in enumerate(per_position)
            ),
            f"vllm:generation_tokens_total{{{labels}}} {tokens}\n",
            f'vllm:request_success_total{{{labels},finished_reason="stop"}} {drafts // 10}\n',
        ]
    )


@dataclass
class CannedState:
    """Each reply has 18 tokens, from 10 drafts that were accepted 6 and 2 times."""

    url: str
    replies: int = 0
    key: str | None = None
    speculates: bool = True
    on_request: Callable = lambda state: None  # It may return a status to fail with.
    on_metrics: Callable = lambda state: None  # It may return other text.
    bodies: list = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class CannedHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        if self.path != "/metrics":
            return self._send(200, json.dumps({"data": [{"id": "m"}]}))
        text = state.on_metrics(state)
        count = state.replies
        text = text or metrics_text(10 * count, [6 * count, 2 * count], 18 * count)
        return self._send(200, text if state.speculates else "vllm:num_requests_running 0\n")

    def do_POST(self):
        state = self.server.state
        state.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if state.key and self.headers["Authorization"] != f"Bearer {state.key}":
            return self._send(401, "{}")
        with state.lock:
            if status := state.on_request(state):
                return self._send(status, json.dumps({"error": {"message": "no\nroom"}}))
            state.replies += 1
        return self._send(200, 'data: {"usage": {"completion_tokens": 18}}\n\ndata: [DONE]\n\n')

    def _send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass
