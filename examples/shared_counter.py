"""Workers share a counter through the store: roundelrun -np 4 python shared_counter.py

With four workers, each reads 0, 4, 8, 12 and so on.
"""

import roundel.numpy as hvd

ROUNDS = 5


def main() -> None:
    hvd.init()
    if hvd.rank() == 0:
        hvd.store.set("counter", 0)
    readings = []
    for _ in range(ROUNDS):
        hvd.barrier()  # Everyone has added.
        readings.append(hvd.store.get("counter"))
        hvd.barrier()  # Everyone has read.
        hvd.store.add("counter", 1)
    print(f"read {readings}")


if __name__ == "__main__":
    main()
