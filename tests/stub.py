"""A scripted OpenAI-compatible server on loopback."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from agentlab import Model

USAGE = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}


@dataclass
class Answer:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0.0
    trickle: float = 0.0


def make_reply(content, *, usage=USAGE, finish="stop", delay=0.0, trickle=0.0, **more):
    if not isinstance(content, str | None):
        content = json.dumps(content)
    choice = {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish}
    return Answer({"choices": [choice], "usage": usage}, delay=delay, trickle=trickle)


def make_tool_call(name, arguments, id="call_1", **more):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}, **more}


def make_tool_reply(name, arguments, **options):
    return make_reply(
        None, tool_calls=[make_tool_call(name, arguments)], **{"finish": "tool_calls"} | options
    )


def make_error(status, message="no", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Answer({"error": {"message": message}}, status, headers)


def make_stream(*events):
    lines = [
        b"data: %s\n\n" % (e if isinstance(e, bytes) else json.dumps(e).encode()) for e in events
    ]
    return Answer(b"".join(lines), headers={"content-type": "text/event-stream"})


def make_delta(finish=None, usage=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}], "usage": usage}


def make_responses_reply(*items, **more):
    """A reply of the Responses API. Text stands for a message."""
    output = [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": item}]}
        if isinstance(item, str)
        else item
        for item in items
    ]
    usage = {"input_tokens": 90, "output_tokens": 10, "total_tokens": 100}
    return Answer({"status": "completed", "output": output, "usage": usage} | more)


def get_last_message(request):
    return request["messages"][-1]["content"]


class Stub(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers, self.paths, self.times, self.billed = [], [], [], [], 0
        self.lock = threading.Lock()
        self.script("ok")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def script(self, *answers):
        """Each is an Answer, content or a function of the request. The last one repeats."""
        self.answers = list(answers)

    def model(self, name="scripted", **options):
        return Model(name, base_url=self.url, **options)

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Some tests disconnect the client deliberately.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        stub = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with stub.lock:
            stub.requests.append(request)
            stub.paths.append(self.path)
            stub.times.append(time.monotonic())
            stub.headers.append({name.lower(): value for name, value in self.headers.items()})
            answer = stub.answers.pop(0) if len(stub.answers) > 1 else stub.answers[0]
            answer = answer(request) if callable(answer) else answer
            answer = answer if isinstance(answer, Answer) else make_reply(answer)
            with suppress(KeyError, TypeError):
                stub.billed += answer.body["usage"]["total_tokens"]
        time.sleep(answer.delay)
        if not answer.status:
            self.close_connection = True
            return
        body = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        self.send_response(answer.status)
        headers = {"content-type": "application/json", "content-length": len(body)}
        for name, value in (headers | answer.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        size = 8 if answer.trickle else len(body)
        for start in range(0, len(body), size):
            self.wfile.write(body[start : start + size])
            time.sleep(answer.trickle)

    def log_message(self, *_):
        pass
