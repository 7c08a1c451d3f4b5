"""Has a fork of the harness's warm interpreter run in this one's place. See `tests/harness/warm`."""

import json
import os
import signal
import socket
import sys

#: The variable that holds the server's address.
SERVER = "TLLM_TEST_WARM_SERVER"
#: `verify` must find and end the descendants of this one, so they have to be its own.
_STAYS_COLD = "tensorrt_llm_ext.verify.child"


def hand_over():
    """Returns only if this interpreter is to run by itself."""
    arguments = [word for word in sys.orig_argv[1:] if word not in ("-B", "-u")]
    is_plain = arguments and (arguments[0] in ("-c", "-m") or not arguments[0].startswith("-"))
    if SERVER not in os.environ or hasattr(sys, "is_warm") or not is_plain or _STAYS_COLD in arguments:
        return
    with open("/proc/self/uid_map") as users:
        if users.read().split()[2] == "1":  # in a user namespace of its own, which the fork couldn't enter
            return
    files = [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]
    job = {
        "pid": os.getpid(),
        "arguments": arguments,
        "files": files,
        "folder": os.getcwd(),
        "path": sys.path,
    }
    message = json.dumps(job | {"environment": dict(os.environ)}).encode()
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ[SERVER])
    socket.send_fds(server, [b"%8d" % len(message)], [os.open("/proc/self/ns/net", os.O_RDONLY), *files])
    server.sendall(message)
    replies = server.makefile()
    fork = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    code = int(replies.readline() or 1)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)
