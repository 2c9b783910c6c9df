"""Joins standard input and output to the socket that its argument names. See _rewards.py."""

import os
import socket
import sys
import threading

server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])


def send() -> None:
    while data := os.read(0, 1 << 16):
        server.sendall(data)
    server.shutdown(socket.SHUT_WR)


threading.Thread(target=send, daemon=True).start()
while answer := server.recv(1 << 16):
    sys.stdout.buffer.write(answer)
    sys.stdout.buffer.flush()
