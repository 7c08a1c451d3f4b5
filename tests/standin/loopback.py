"""`python loopback.py COMMAND...` brings this network namespace's loopback up, then becomes the command."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.environ.update(OMPI_MCA_btl="self,sm,tcp", OMPI_MCA_btl_tcp_if_include="lo")
    os.execvp(sys.argv[1], sys.argv[1:])
