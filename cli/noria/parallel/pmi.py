"""The part of the PMI-1 protocol through which MPICH's ranks find each other, for launchers that lack it."""

import os
import socket
import threading
from contextlib import suppress
from itertools import groupby


def process_mapping(hosts: list[str]) -> str:
    """Which ranks share memory: runs of (first node, nodes, ranks on each)."""
    nodes = list(dict.fromkeys(hosts))
    runs = [f"({nodes.index(host)},1,{len(list(ranks))})" for host, ranks in groupby(hosts)]
    return f"(vector,{','.join(runs)})"


def answer_farewell(descriptor: int) -> None:
    """MPICH takes its leave at exit, when no server thread runs any more. Have the answer waiting for it."""
    own_end, other_end = socket.socketpair()
    with own_end:
        other_end.sendall(b"cmd=finalize_ack rc=0\n")
        other_end.detach()
        os.dup2(own_end.fileno(), descriptor)


class PmiServer:
    def __init__(self, hosts: list[str]) -> None:
        self._size = len(hosts)
        self._name = f"noria-{os.urandom(8).hex()}"  # MPICH names its shared memory after this
        self._values = {"PMI_process_mapping": process_mapping(hosts)}
        self._barrier = threading.Barrier(self._size)

    def serve(self, link: socket.socket) -> None:
        """Answer one rank, in the background."""
        threading.Thread(target=self._converse, args=(link,), daemon=True).start()

    def _converse(self, link: socket.socket) -> None:
        with suppress(OSError), link.makefile("r", encoding="ascii") as lines:
            for line in lines:
                request = dict(field.split("=", 1) for field in line.split() if "=" in field)
                if answer := self._answer(request):
                    link.sendall(f"cmd={answer}\n".encode())

    def _answer(self, request: dict[str, str]) -> str | None:
        match request["cmd"]:
            case "put":
                self._values[request["key"]] = request["value"]
                return "put_result rc=0"
            case "get":
                value = self._values.get(request["key"])
                return "get_result rc=-1 msg=not_found" if value is None else f"get_result rc=0 value={value}"
            case "barrier_in":
                self._barrier.wait()
                return "barrier_out rc=0"
        return {
            "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
            "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
            "get_appnum": "appnum rc=0 appnum=0",
            "get_my_kvsname": f"my_kvsname rc=0 kvsname={self._name}",
            "get_universe_size": f"universe_size rc=0 size={self._size}",
        }.get(request["cmd"])
