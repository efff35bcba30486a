"""Makes files and their names survive a crash of the host."""

import errno
import os
from pathlib import Path

_UNSUPPORTED = (errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def flush(*paths: Path) -> None:
    """Writes files or directories to the disk. Some file systems cannot sync a directory."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED or not path.is_dir():
                raise
        finally:
            os.close(descriptor)
