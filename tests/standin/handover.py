"""Has a fork of the harness's warm interpreter run in this one's place. See `tests/harness/warm`."""

import json
import os
import signal
import socket
import sys
import traceback

#: The variable that holds the server's address.
SERVER = "TLLM_TEST_WARM_SERVER"


def hand_over():
    """Returns only if this interpreter is to run by itself, as does one with options that a fork can't take.

    `verify` starts its child with `-X faulthandler`, and so has real descendants to find and end.
    """
    arguments = [word for word in sys.orig_argv[1:] if word not in ("-B", "-R", "-u", "-Xfaulthandler")]
    is_plain = arguments and (arguments[0] in ("-c", "-m") or not arguments[0].startswith("-"))
    if not os.environ.get(SERVER) or hasattr(sys, "is_warm") or not is_plain:
        return
    with open("/proc/self/uid_map") as users:
        if users.read().split()[2] == "1":  # in a user namespace of its own, which the fork couldn't enter
            return
    try:
        _wait_for_a_fork(arguments)
    except BaseException:  # `site` would swallow it, and run the program without the stand-in
        traceback.print_exc()
    os._exit(1)


def _wait_for_a_fork(arguments):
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
