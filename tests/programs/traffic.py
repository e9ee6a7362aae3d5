"""A Python process that talks to itself over loopback. It prints its pid, then runs the function that each line names
and prints the result as JSON."""

import asyncio
import ctypes
import http.server
import json
import os
import socket
import sys
import tempfile
import threading
import time
import urllib.request

BODY = bytes(range(256)) * 200


def pair(family=socket.AF_INET):
    with socket.create_server(("127.0.0.1" if family == socket.AF_INET else "::1", 0), family=family) as listener:
        client = socket.create_connection(listener.getsockname()[:2])
        return client, listener.accept()[0]


def fetch():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(BODY)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        serving = threading.Thread(target=server.handle_request)
        serving.start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{server.server_port}/page") as reply:
            is_whole = reply.read() == BODY
        serving.join()
    return {"port": server.server_port, "is_whole": is_whole}


def echo():
    async def answer(reader, writer):
        while line := await reader.readline():
            writer.write(line.upper())
        writer.close()

    async def talk():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            lines = []
            for number in range(50):
                writer.write(f"line {number}\n".encode())
                lines.append((await reader.readline()).decode())
            handle = writer.get_extra_info("socket").fileno()
            writer.close()
        return {"socket": handle, "received": "".join(lines)}

    return asyncio.run(talk())


def burst(count):
    client, server = pair()
    with client, server:
        for number in range(int(count)):
            client.sendall(b"%07d\n" % number)
            server.recv(8, socket.MSG_WAITALL)
        return {"client": client.fileno(), "server": server.fileno()}


def ping_pong(count):
    """Seconds."""
    client, server = pair()

    def answer():
        while data := server.recv(64):
            server.sendall(data)

    with client, server:
        answering = threading.Thread(target=answer)
        answering.start()
        started = time.perf_counter()
        for _ in range(int(count)):
            client.sendall(b"x" * 32)
            assert client.recv(64) == b"x" * 32
        elapsed = time.perf_counter() - started
        client.shutdown(socket.SHUT_WR)
        answering.join()
    return elapsed


kept = []


def lifecycle():
    client, server = pair(socket.AF_INET6)
    kept.extend((client, server))
    client.sendall(b"peek")
    server.recv(2, socket.MSG_PEEK)
    server.recv(4)
    with tempfile.TemporaryFile() as file:
        os.write(file.fileno(), b"no traffic")
    return {"client": client.fileno(), "server": server.fileno(), "ports": [end.getsockname()[1] for end in kept[-2:]]}


def datagrams():
    first, second = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    kept.extend((first, second))
    for end in (first, second):
        end.bind(("127.0.0.1", 0))
    first.sendto(b"ping", second.getsockname())
    second.sendto(b"pong", second.recvfrom(99)[1])
    first.recvfrom(99)
    return {"sockets": [first.fileno(), second.fileno()], "ports": [end.getsockname()[1] for end in (first, second)]}


def vectors():
    """Each way of moving several buffers in one call; then the buffers are overwritten."""
    client, server = pair()
    parts, rooms = [bytearray(b"one "), bytearray(), bytearray(b"two")], [bytearray(3), bytearray(9)]
    with client, server:
        if sys.platform == "win32":
            winsock, count, flags = ctypes.WinDLL("ws2_32"), ctypes.c_uint32(), ctypes.c_uint32()
            winsock.WSASend(client.fileno(), wsabufs(parts), 3, ctypes.byref(count), 0, None, None)
            winsock.WSARecv(server.fileno(), wsabufs(rooms), 2, ctypes.byref(count), ctypes.byref(flags), None, None)
        else:
            os.writev(client.fileno(), parts), os.readv(server.fileno(), rooms)
            client.sendmsg(parts), server.recvmsg_into(rooms)
            os.write(client.fileno(), b"one two"), os.read(server.fileno(), 99)
    for buffer in (*parts, *rooms):
        buffer[:] = b"?" * len(buffer)


def wsabufs(buffers):
    pairs = ((len(data), ctypes.addressof((ctypes.c_char * len(data)).from_buffer(data))) for data in buffers)
    return (ctypes.c_size_t * 2 * len(buffers))(*pairs)


if sys.platform == "linux":
    ctypes.CDLL(None).prctl(0x59616D61, os.getppid(), 0, 0, 0)  # PR_SET_PTRACER
print(os.getpid(), flush=True)
for line in sys.stdin:
    name, *arguments = line.split()
    print(json.dumps(globals()[name](*arguments)), flush=True)
