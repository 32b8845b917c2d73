"""Start llama.cpp's own binaries, as the reference for GGUF files."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager

from support import skip_or_fail_in_ci


def find_executable(name):
    return shutil.which(name) or skip_or_fail_in_ci(f"llama.cpp's {name} is not on PATH")


@contextmanager
def start_llama_server(path):
    """Yield a function that posts to a llama.cpp server on loopback."""
    with socket.socket() as port_socket:
        port_socket.bind(("127.0.0.1", 0))
        port = port_socket.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post_json(route, **body):
        with opener.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode()) as response:
            return json.load(response)

    args = ["-m", path, "--port", str(port), "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    args += ["--host", "127.0.0.1", "-c", "256", "-np", "1"]
    with subprocess.Popen(
        [find_executable("llama-server"), *args], stderr=subprocess.DEVNULL
    ) as server:
        try:
            while True:
                assert server.poll() is None, "llama.cpp did not load the file"
                try:
                    post_json("tokenize", content="")
                    break
                except OSError:
                    time.sleep(0.05)
            yield post_json
        finally:
            server.kill()
