"""A CPython with many threads: crowd.py THREADS. It prints its pid once they have all started.

For each line on its input, every thread works once, and it prints a digest of all their results. The line `busy` also
keeps two more threads working until the next line. They end the program if a result is ever wrong.
"""

import hashlib
import json
import os
import sys
import threading

count = int(sys.argv[1])
threading.stack_size(1 << 20)
results = [None] * count
turns = [threading.Semaphore(0) for _ in range(count)]
finished = threading.Semaphore(0)
busy = threading.Event()


def work(number):
    table = {str(key): [key * number, key / 4, b"%d" % key in b"12345"] for key in range(12)}
    return json.dumps(sorted(json.loads(json.dumps(table)).items()))


def serve(number):
    while turns[number].acquire():
        results[number] = work(number)
        finished.release()


def keep_busy(number):
    while busy.wait():
        if work(number) != results[number]:
            os._exit(1)


for number in range(count):
    threading.Thread(target=serve, args=(number,), daemon=True).start()
for number in range(2):
    threading.Thread(target=keep_busy, args=(number,), daemon=True).start()
print(os.getpid(), flush=True)
for line in sys.stdin:
    busy.clear()
    for turn in turns:
        turn.release()
    for _ in turns:
        finished.acquire()
    if line.strip() == "busy":
        busy.set()
    print(hashlib.sha256("".join(results).encode()).hexdigest(), flush=True)
os._exit(0)
