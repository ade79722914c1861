"""Real servers on 127.0.0.1, each in a separate process."""

import http.client
import json
import re
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass

from support import COMMAND


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    startup_log: str = ""

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, body=None, path="/predict", headers=None):
        """Return the status and the JSON response. A list or dict is sent as JSON, and an iterator in chunks."""
        body = json.dumps(body) if isinstance(body, list | dict) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            return response.status, json.loads(response.read(), parse_constant=_reject_constant)


def _reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


@contextmanager
def run_server(working_directory, *arguments, command=(*COMMAND, "serve", "--port", "0")):
    """Run `stackrun serve` on a free port."""
    command = [*command, *map(str, arguments)]
    with subprocess.Popen(command, cwd=working_directory, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            startup_log = ""
            while not (match := re.search(r"at http://127\.0\.0\.1:(\d+)", startup_log)):
                line = process.stderr.readline()
                assert line, startup_log
                startup_log += line
            yield Server(process, int(match[1]), startup_log)
        finally:
            process.kill()
