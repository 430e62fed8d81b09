"""Signed, durable messages across one link: `python -m benchmarks.federation [--messages N] [--bytes N]`.

Two node processes and this one share the machine. A message counts when the far agent has it, so each was committed
by the first node, signed, verified, and committed by the second.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import uvloop
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from map_sdk import connect
from tests.support.federation import pair_processes
from tests.support.process import NodeProcess

WINDOW = 500


def verify_rate(size: int) -> float:
    key, data = Ed25519PrivateKey.generate(), bytes(size + 300)
    public, signature, began = key.public_key(), key.sign(data), time.process_time()
    for _ in range(3000):
        public.verify(signature, data)
    return 3000 / (time.process_time() - began)


async def measure(alpha: NodeProcess, beta: NodeProcess, messages: int, size: int) -> tuple[float, list[float]]:
    async with connect(data=alpha.folder, name="ada") as ada, connect(data=beta.folder, name="bob") as bob:

        async def send_all() -> None:
            for start in range(0, messages, WINDOW):
                numbers = range(start, min(start + WINDOW, messages))
                await asyncio.gather(*(ada.send("map://beta/bob", [number, "x" * size]) for number in numbers))

        began = time.perf_counter()
        sending = asyncio.create_task(send_all())
        for number in range(messages):
            if (got := (await bob.receive(60)).payload[0]) != number:
                raise SystemExit(f"message {got} came in the place of {number}")
        rate = messages / (time.perf_counter() - began)
        await sending

        async def echo(message: object) -> str:
            return "pong"

        bob.on_message(echo)
        round_trips = []
        for _ in range(200):
            began = time.perf_counter()
            await ada.request("map://beta/bob", "ping")
            round_trips.append(1000 * (time.perf_counter() - began))
        return rate, round_trips


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=20_000)
    parser.add_argument("--bytes", type=int, default=200, help="of text in each payload")
    options = parser.parse_args()
    verified = verify_rate(options.bytes)
    with (
        tempfile.TemporaryDirectory() as scratch,
        NodeProcess(Path(scratch, "alpha"), "--system-id", "alpha") as alpha,
        NodeProcess(Path(scratch, "beta"), "--system-id", "beta") as beta,
    ):
        pair_processes(alpha, beta)
        rate, round_trips = uvloop.run(measure(alpha, beta, options.messages, options.bytes))
    target = min(4000, verified / 2)
    print(f"Ed25519 verifications on one core  {verified:8,.0f} a second")
    print(f"signed, durable messages           {rate:8,.0f} a second (target {target:,.0f})")
    print(f"request and reply, median          {statistics.median(round_trips):8.1f} ms")


if __name__ == "__main__":
    main()
