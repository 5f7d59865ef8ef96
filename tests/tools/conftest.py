import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import ThreadingHTTPServer

import pytest

from ascend_spec.tools.acceptance.report import Report
from ascend_spec.tools.cli import main
from tests.support.canned_server import CannedHandler, CannedState


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def complaint(self):
        (line,) = (text for text in self.err.splitlines() if text.startswith("ascend-spec:"))
        return line


@pytest.fixture
def cli(capsys):
    def run(*args):
        code = main(list(map(str, args)))
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def save(tmp_path):
    def write(content, encoding="utf-8"):
        text = json.dumps(content.to_json()) if isinstance(content, Report) else content
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_text(text, encoding=encoding)
        return path

    return write


@contextmanager
def canned_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), CannedHandler) as server:
        server.state = CannedState(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.state
        server.shutdown()


@pytest.fixture
def canned():
    with canned_server() as state:
        yield state


@pytest.fixture
def second():
    with canned_server() as state:
        yield state
