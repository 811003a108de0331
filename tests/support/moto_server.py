"""moto's S3 on a loopback port, handling one request at a time: `python moto_server.py PORT`.

moto checks a condition and then writes, with no lock around the two, so that of two racing writers both can win. Its
reads and listings can likewise meet an object that is half replaced. On S3 each of these is atomic.
"""

import io
import logging
import re
import sys
import threading

from werkzeug.serving import run_simple
from werkzeug.test import run_wsgi_app
from werkzeug.wsgi import get_input_stream


def one_at_a_time(app):
    """A WSGI app's requests take turns. A client that is slow to send or to receive holds up nobody else."""
    turn = threading.Lock()

    def serve(environ, start_response):
        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        with turn:
            response = app(environ, start_response)
            try:
                return list(response)
            finally:
                if hasattr(response, "close"):
                    response.close()

    return serve


def quick_ranges(app):
    """Cut plain ranges from what moto last gave for the whole object, since it takes milliseconds for each itself.

    Anything but a read forgets all objects. A range that is conditional or not wholly inside its object goes to moto.
    """
    objects = {}

    def serve(environ, start_response):
        method = environ["REQUEST_METHOD"]
        if method not in ("GET", "HEAD"):
            objects.clear()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", environ.get("HTTP_RANGE", ""))
        conditional = any(name.startswith("HTTP_IF_") for name in environ)
        if method != "GET" or not span or conditional or environ["QUERY_STRING"]:
            return app(environ, start_response)
        key = environ["HTTP_HOST"], environ["PATH_INFO"], "HTTP_AUTHORIZATION" in environ
        if key not in objects:
            whole = {name: value for name, value in environ.items() if name != "HTTP_RANGE"}
            body, status, headers = run_wsgi_app(app, whole, buffered=True)
            objects[key] = (b"".join(body), headers.get("ETag")) if status.startswith("200") else (b"", None)
        (data, etag), (first, last) = objects[key], map(int, span.groups())
        if not first <= last < len(data):
            return app(environ, start_response)
        extent = [("Content-Length", str(last + 1 - first)), ("Content-Range", f"bytes {first}-{last}/{len(data)}")]
        start_response("206 Partial Content", [*extent, ("ETag", etag)])
        return [data[first : last + 1]]

    return serve


if __name__ == "__main__":
    from moto.server import DomainDispatcherApplication, create_backend_app

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    moto = DomainDispatcherApplication(create_backend_app)
    run_simple("127.0.0.1", int(sys.argv[1]), one_at_a_time(quick_ranges(moto)), threaded=True)
