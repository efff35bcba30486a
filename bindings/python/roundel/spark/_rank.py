"""The program of a rank. It takes its task's process id, and a socket that leads to that task."""

import ctypes
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from roundel.common.exceptions import PeerError

_PR_SET_PDEATHSIG = 1


def main(parent: int, descriptor: int) -> None:
    # Spark may kill the task without warning.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        raise SystemExit("Spark has ended this rank's task")
    os.set_inheritable(descriptor, False)
    task = Connection(descriptor)
    os.register_at_fork(after_in_child=task.close)
    folders, call = task.recv()
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    try:
        function, args, kwargs = pickle.loads(call)
        task.send(("returned", cloudpickle.dumps(function(*args, **kwargs))))
    except BaseException as error:
        # Sent now, because the process may be slow to exit, and the others fail meanwhile.
        if not (task.closed or (isinstance(error, SystemExit) and not error.code)):
            task.send(("raised", isinstance(error, PeerError), traceback.format_exc().rstrip()))
        raise


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
