"""The engine's process: `python -m tensorrt_llm_ext.verify.child FD` runs each call that it is sent."""

import contextlib
import os
import pickle
import sys
import traceback
from multiprocessing.connection import Connection


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # or the ranks would keep it open after a crash
    with Connection(descriptor) as connection, contextlib.suppress(EOFError):
        while True:
            call = connection.recv_bytes()
            try:
                function, args = pickle.loads(call)
                connection.send((True, function(*args)))
            except Exception as error:
                traceback.print_exc()
                connection.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main(int(sys.argv[1]))
