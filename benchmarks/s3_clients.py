"""Client CPU for one ranged GET, for each way of reading S3 from Python.

    python -m benchmarks.s3_clients

Reads 40 KB ranges from a local MinIO, 64 at a time. The server is another process, so its CPU is not counted. With a
large dataset nearly every read is of another object, so presigning is measured both with and without reuse.
"""

import argparse
import asyncio
import os
import random
import statistics
import time
from contextlib import ExitStack

import aiohttp
import s3fs
import yarl

from tests.support.s3_server import BUCKET, KEY, SECRET, S3Server, isolate_from_aws
from tilestream._storage import open_store

OBJECTS, OBJECT_BYTES, RANGE_BYTES, IN_FLIGHT = 16, 2 << 20, 40_000, 64


def in_batches(runner, get):
    async def batch(ranges):
        return await asyncio.gather(*(get(*wanted) for wanted in ranges))

    return lambda ranges: runner.run(batch(ranges))


def clients(server, stack):
    """Yields a name and a function from ranges to their bytes."""
    runner = stack.enter_context(asyncio.Runner())
    config = {"signature_version": "s3v4", "max_pool_connections": IN_FLIGHT}
    fs = s3fs.S3FileSystem(asynchronous=True, config_kwargs=config, **server.options)
    boto = runner.run(fs.set_session())
    stack.callback(lambda: runner.run(boto.close()))
    yield "s3fs", in_batches(runner, lambda key, at, n: fs._cat_file(f"{BUCKET}/{key}", start=at, end=at + n))

    async def new_session():
        return aiohttp.ClientSession()

    session = runner.run(new_session())
    stack.callback(lambda: runner.run(session.close()))
    urls = {}

    async def presigned(key, start, length, reuse):
        if not reuse or key not in urls:
            urls[key] = yarl.URL(await fs._url(f"{BUCKET}/{key}"), encoded=True)
        async with session.get(urls[key], headers={"Range": f"bytes={start}-{start + length - 1}"}) as response:
            return await response.read()

    yield "aiohttp, presigned for each read", in_batches(runner, lambda *wanted: presigned(*wanted, reuse=False))
    yield "aiohttp, presigned once", in_batches(runner, lambda *wanted: presigned(*wanted, reuse=True))

    try:
        from obstore.store import S3Store
    except ImportError:
        print("obstore is not installed, and is left out")
    else:
        keys = {"access_key_id": KEY, "secret_access_key": SECRET}
        rust = S3Store(BUCKET, endpoint=server.endpoint, client_options={"allow_http": True}, **keys)

        async def with_obstore(key, start, length):
            return await rust.get_range_async(key, start=start, length=length)

        yield "obstore", in_batches(runner, with_obstore)

    yield "tilestream", open_store(server.url, server.options).read_ranges


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=15, help=f"of {IN_FLIGHT} reads, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    isolate_from_aws()
    rng, data = random.Random(0), os.urandom(OBJECT_BYTES)

    def batch():
        starts = (rng.randrange(OBJECT_BYTES - RANGE_BYTES) for _ in range(IN_FLIGHT))
        return [(f"part/{rng.randrange(OBJECTS)}", start, RANGE_BYTES) for start in starts]

    with S3Server() as server, ExitStack() as stack:
        store = open_store(server.url, server.options)
        for i in range(OBJECTS):
            store.write(f"part/{i}", data)
        print(f"{server.kind}, {os.cpu_count()} cores; the median of {arguments.rounds} rounds")
        print(f"{'client':34} {'CPU ms a GET':>12} {'GETs a second':>14}")
        for name, read in clients(server, stack):
            ranges = batch()
            assert list(map(bytes, read(ranges))) == [data[start : start + length] for _, start, length in ranges]
            costs, rates, count = [], [], arguments.batches * IN_FLIGHT
            for _ in range(arguments.rounds):
                batches = [batch() for _ in range(arguments.batches)]
                cpu, wall = time.process_time(), time.perf_counter()
                for ranges in batches:
                    read(ranges)
                costs.append((time.process_time() - cpu) / count * 1000)
                rates.append(count / (time.perf_counter() - wall))
            print(f"{name:34} {statistics.median(costs):12.3f} {statistics.median(rates):14.0f}")


if __name__ == "__main__":
    main()
