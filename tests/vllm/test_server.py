"""`uncann run vllm serve`, as the manual has it."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from tests.vllm.test_offline import NEAR_TIE, SMOLLM2

pytestmark = pytest.mark.projects

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(port, path, **body):
    data = json.dumps({"model": SMOLLM2} | body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/{path}", data, {"Content-Type": "application/json"})
    with DIRECT.open(request, timeout=600) as response:
        return response.read().decode()


def resident_bytes(pid):
    """Of a process and its descendants."""
    children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")).split()
    own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return own + sum(map(resident_bytes, children))


def wait_for(server, port, log):
    while True:
        assert server.poll() is None, log.read_text()
        try:
            return DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=10).close()
        except OSError:
            time.sleep(1)


@pytest.mark.parametrize("flags", [[], ["--enforce-eager", "--max-model-len", "2048", "--max-num-seqs", "4"]], ids=len)
def test_it_answers_and_leaves_the_hosts_memory(shell, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "uncann", "run", "vllm", "serve", SMOLLM2, "--host", "127.0.0.1", "--port", port, *flags]
    with (log := shell.folder / "server.log").open("w") as file:
        server = shell.start(*command, stdout=file, stderr=subprocess.STDOUT)
    try:
        wait_for(server, port, log)
        asked = {"prompt": "def fibonacci(n):", "max_tokens": 12, "temperature": 0, "return_token_ids": True}
        (answer,) = json.loads(post(port, "completions", **asked))["choices"]
        chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 8}
        sampling = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "frequency_penalty": 0.5, "logprobs": True}
        assert post(port, "chat/completions", **chat, **sampling, stream=True).rstrip().endswith("data: [DONE]")
        chosen = post(port, "chat/completions", **chat, temperature=0, structured_outputs={"choice": ["Oslo", "Paris"]})
        assert json.loads(chosen)["choices"][0]["message"]["content"] == "Paris"
        assert resident_bytes(server.pid) < 5 << 30
    finally:
        server.send_signal(signal.SIGTERM)
        status = server.wait(120)
    assert status == 0
    assert max(shell.gaps(SMOLLM2, [[answer["prompt_token_ids"], answer["token_ids"]]])) <= NEAR_TIE
