"""An HTTP server with a model of three tokens, into which a test of `qualify` plants faults."""

import json
import math
import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer

from tests.support.canned_server import CannedHandler, metrics_text

CHANCES = {70001: 0.6, 70002: 0.35, 70003: 0.05}
LIKELIEST, _, WRONG = CHANCES
NAN = {"error": {"message": "the target model's logits held NaN"}}


@dataclass
class Toy:
    length: int = 3
    plugins: tuple = (True,)  # By engine.
    frontend: str = "uvicorn"
    schedule: str = "none"
    series: str = ""  # Further ones.
    fault: str = ""
    url: str = ""
    replies: int = 0
    tokens: int = 0
    root: str = "/a/m"
    draw: random.Random = field(default_factory=lambda: random.Random(0))

    def metrics(self):
        lines = [self.series() if callable(self.series) else self.series]
        for engine, has_it in enumerate(self.plugins):
            own = f'engine="{engine}"'
            count, tokens = (self.replies, self.tokens) if engine == 0 else (0, 0)
            text = metrics_text(10 * count, [5 * count] * self.length, tokens, engine)
            lines += [line for line in text.split("\n") if self.length or "spec_" not in line]
            lines += [
                f'ascend_spec:info{{{own},version="1",rule="standard",backend="triton"}} 1',
                f'ascend_spec:setup{{{own},build="1 (ab)",host="0.35",method="mtp",'
                f'passes="{self.length}",schedule="{self.schedule}"}} 1',
            ] * has_it
        return "\n".join(lines)

    def greedy(self, count):
        tokens = [LIKELIEST] * (8 if self.fault == "cut" else count)
        tokens[3] = WRONG if self.fault == "wrong" else LIKELIEST
        top = [{"token": f"token_id:{t}", "logprob": math.log(p)} for t, p in CHANCES.items()]
        return {"token_ids": tokens, "logprobs": {"content": [{"top_logprobs": top}] * len(tokens)}}

    def sampled(self, count):
        weights = [0.7, 0.25, 0.05] if self.fault == "biased" else CHANCES.values()
        logprobs = {str(token): math.log(chance) for token, chance in CHANCES.items()}
        chosen = self.draw.choices([*logprobs.values()], weights, k=count)
        return {"logprobs": {"token_logprobs": chosen, "top_logprobs": [logprobs] * count}}


class _Handler(CannedHandler):
    def version_string(self):
        return self.server.state.frontend

    def do_GET(self):
        card = {"data": [{"id": "m", "root": self.server.state.root, "max_model_len": 99}]}
        is_metrics = self.path.partition("?")[0].endswith("/metrics")
        self._send(200, self.server.state.metrics() if is_metrics else json.dumps(card))

    def do_POST(self):
        toy = self.server.state
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        count, toy.replies = body["max_tokens"], toy.replies + 1
        if toy.fault == "nan" and body.get("temperature") != 0 and toy.replies % 10 == 0:
            return self._send(500, json.dumps(NAN))
        if body.get("stream"):
            usage = {"usage": {"completion_tokens": count // (2 if toy.fault == "short" else 1)}}
            toy.tokens += usage["usage"]["completion_tokens"]
            return self._send(200, f"data: {json.dumps(usage)}\n\ndata: [DONE]\n\n")
        choice = toy.greedy(count) if "messages" in body else toy.sampled(count)
        return self._send(200, json.dumps({"choices": [choice]}))


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def toy_deployment(**fields):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.state = Toy(url=f"http://127.0.0.1:{server.server_port}", **fields)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.state
        finally:
            server.shutdown()
