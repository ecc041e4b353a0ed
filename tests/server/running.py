"""A real `sharkrun serve` on a free port, and ways to look at it."""

import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support import command, scratch, wait_for, workers

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


class Client:
    def __init__(self, port, key=None):
        self.port = port
        self.key = key
        self.url = f"http://127.0.0.1:{port}"
        self.options = {"base_url": f"{self.url}/v1", "api_key": key or "none", "max_retries": 0}
        self.client = openai.OpenAI(**self.options)

    def send(self, path, body=None, headers=None, buffer=None):
        """Gives the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)
        if buffer:
            connection.sock = socket.socket()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, buffer)
            connection.sock.connect(("127.0.0.1", self.port))
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | (headers or {})
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        with connection.getresponse() as response:
            response.text = response.read().decode()
        connection.close()
        return response

    def json(self, path, body=None):
        response = self.call(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def refusal(self, path, body=None, headers=None):
        response = self.call(path, body, headers)
        error = json.loads(response.text)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return response.status, error["message"]

    def metrics(self):
        """By name, with the values of any labels but the model's after it."""
        return {
            " ".join([name, *(v for k, v in sorted(labels.items()) if k != "model_name")]): value
            for family in text_string_to_metric_families(self.call("/metrics").text)
            for name, labels, value, *_ in family.samples
            if "model_name" in labels
        }

    def requests(self):
        return self.json("/status")["requests"]

    def is_idle(self):
        status = self.json("/status")
        held = [tier["held"] for tier in status["tiers"].values()]
        return not any([*held, *status["requests"].values()])


class Server(Client):
    def __init__(self, vmfb, *flags, key=None, env=None, prefix=(), port=0):
        """`prefix` is a command that runs the server's own."""
        self._log = scratch() / "log"
        env = os.environ | (env or {}) | ({"SHARKRUN_API_KEY": key} if key else {})
        with self._log.open("w") as log:
            arguments = [*prefix, *command("serve", "--vmfb", vmfb, "--port", port, *flags)]
            self.process = subprocess.Popen(arguments, stdout=log, stderr=log, env=env)
        super().__init__(int(wait_for(self._address, 180)[1]), key)

    def _address(self):
        assert self.process.poll() is None, self.log
        return re.search(r"Serving on http://127.0.0.1:(\d+)", self.log)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(90)
        finally:
            self.process.kill()
        assert not re.search("Traceback|Error in|nanobind: leaked", self.log), self.log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def worker(self):
        return wait_for(lambda: workers(self.process.pid))[0]


@contextmanager
def frozen(server):
    worker = server.worker
    worker.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            worker.resume()


def wait_for_pause(server, before):
    """Waits until the server has stopped generating, and returns its tokens since `before`."""
    counts = []

    def has_paused():
        time.sleep(0.1)
        counts.append(server.json("/status")["generated_tokens"] - before)
        return counts[-1] > 0 and counts[-8:] == [counts[-1]] * 8

    wait_for(has_paused)
    return counts[-1]


def events(text):
    assert text.endswith("\n\ndata: [DONE]\n\n")
    data = [event for event in text.split("\n\n")[:-2] if not event.startswith(":")]
    return [json.loads(event.removeprefix("data: ")) for event in data]


def named_events(text):
    """The events of a Responses or Messages stream. Each is named after its type."""
    assert text.endswith("\n\n")
    found = [re.fullmatch(r"event: (.+)\ndata: (.+)", each) for each in text.split("\n\n")[:-1]]
    assert all(json.loads(each[2])["type"] == each[1] for each in found)
    return [json.loads(each[2]) for each in found]
