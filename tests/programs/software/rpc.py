"""An echo service on gRPC: rpc.py server|unary|streaming ADDRESS PORT [ROUNDS]."""

import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

ROLE, TARGET = sys.argv[1], f"{sys.argv[2]}:{sys.argv[3]}"


def serve():
    methods = {
        "One": grpc.unary_unary_rpc_method_handler(lambda message, _: message),
        "Each": grpc.stream_stream_rpc_method_handler(lambda messages, _: messages),
    }
    handlers = [grpc.method_handlers_generic_handler("Echo", methods)]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    server.add_insecure_port(TARGET)
    server.start()
    server.wait_for_termination()


def unary(channel, messages):
    call = channel.unary_unary("/Echo/One")
    for message in messages:
        assert call(message) == message


def streaming(channel, messages):
    outgoing = queue.SimpleQueue()
    replies = channel.stream_stream("/Echo/Each")(iter(outgoing.get, None))
    for message in messages:
        outgoing.put(message)
        assert next(replies) == message
    outgoing.put(None)
    assert list(replies) == []


if ROLE == "server":
    serve()
else:
    rounds = int(sys.argv[4])
    with grpc.insecure_channel(TARGET, [("grpc.enable_http_proxy", 0)]) as channel:
        start = time.monotonic()
        converse = {"unary": unary, "streaming": streaming}[ROLE]
        converse(channel, (b"%d;" % number * 100 for number in range(rounds)))
        print(f"verified {rounds / (time.monotonic() - start)} a second")
