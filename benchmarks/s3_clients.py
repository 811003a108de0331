"""Client CPU for one ranged GET, for each way of reading S3 from Python.

    python -m benchmarks.s3_clients [--tls]

Reads 55 KB ranges from nginx on loopback, 64 at a time. The server is another process, so its CPU is not counted.
With a large dataset nearly every read is of another object, so presigning is measured both with and without reuse.
"""

import argparse
import asyncio
import os
import random
import ssl
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import s3fs
import yarl

from tests.support.nginx import Nginx
from tests.support.s3_server import BUCKET, KEY, SECRET, isolate_from_aws
from tilestream._kernels import loading
from tilestream._storage import open_store

OBJECTS, OBJECT_BYTES, RANGE_BYTES, IN_FLIGHT = 16, 2 << 20, 55_000, 64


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
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=server.certificate))
        )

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
        trust = {"root_certificate": Path(server.certificate).read_bytes()} if server.certificate else {}
        rust = S3Store(BUCKET, endpoint=server.endpoint, client_options={"allow_http": True, **trust}, **keys)

        async def with_obstore(key, start, length):
            return await rust.get_range_async(key, start=start, length=length)

        yield "obstore", in_batches(runner, with_obstore)

    loading.load("sockets")
    yield "tilestream", open_store(server.url, server.options).read_ranges
    loading.kernels["sockets"] = None
    yield "tilestream, without its kernel", open_store(server.url, server.options).read_ranges


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=15, help=f"of {IN_FLIGHT} reads, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tls", action="store_true")
    arguments = parser.parse_args()
    isolate_from_aws()
    rng, data = random.Random(0), os.urandom(OBJECT_BYTES)

    def batch():
        starts = (rng.randrange(OBJECT_BYTES - RANGE_BYTES) for _ in range(IN_FLIGHT))
        return [(str(rng.randrange(OBJECTS)), start, RANGE_BYTES) for start in starts]

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for i in range(OBJECTS):
            (folder / str(i)).write_bytes(data)
        server = stack.enter_context(Nginx(folder, tls=arguments.tls))
        print(f"{server.endpoint}, {os.cpu_count()} cores; the median of {arguments.rounds} rounds")
        print(f"{'client':34} {'CPU µs a GET':>12} {'GETs a second':>14}")
        for name, read in clients(server, stack):
            ranges = batch()
            assert list(map(bytes, read(ranges))) == [data[start : start + length] for _, start, length in ranges]
            costs, rates, count = [], [], arguments.batches * IN_FLIGHT
            for _ in range(arguments.rounds):
                batches = [batch() for _ in range(arguments.batches)]
                cpu, wall = time.process_time(), time.perf_counter()
                for ranges in batches:
                    read(ranges)
                costs.append((time.process_time() - cpu) / count * 1e6)
                rates.append(count / (time.perf_counter() - wall))
            print(f"{name:34} {statistics.median(costs):12.0f} {statistics.median(rates):14.0f}")


if __name__ == "__main__":
    main()
