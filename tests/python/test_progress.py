"""What a long wait prints. A machine whose partner never comes waits for as long as the test likes."""

import os
import pty
import select
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.own_pool


def printed_while_waiting(ends, until):
    reading, writing = ends
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables |= {"TUTTI_PROGRESS": "on", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    command, printed = [sys.executable, "-m", "tutti", "run", "train.py"], b""
    with subprocess.Popen(command, stderr=writing, env=os.environ | variables) as process:
        try:
            while until not in printed and select.select([reading], [], [], 100)[0]:
                printed += os.read(reading, 1000)
        finally:
            process.kill()
            for end in ends:
                os.close(end)
    return printed.decode()


def test_a_terminal_gets_a_line_that_is_redrawn():
    first, *lines = printed_while_waiting(pty.openpty(), b" s\r").split("\r\x1b[K")
    assert first == ""
    assert len(set(lines)) >= 2
    assert all(line.startswith("tutti: waiting for the other machines, ") and "\n" not in line for line in lines)


def test_a_pipe_gets_a_plain_line():
    assert printed_while_waiting(os.pipe(), b"\n") == "tutti: waiting for the other machines, which takes a while.\n"
