"""moto's S3 server on loopback, behind a gate that records each request and can refuse or drop it."""

import logging
import socket
import threading
from contextlib import contextmanager

import fsspec
import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from pipeline_lib.utils import object_storage


class S3:
    def __init__(self):
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.requests = []  # the method, the path and the range of each
        self.fault = lambda method, path, start: None  # or "refuse", or "drop"

    def __call__(self, environ, start_response):
        method, path, wanted = environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE")
        self.requests.append((method, path, wanted))
        fault = self.fault(method, path, int(wanted[6:].partition("-")[0]) if wanted else None)
        if fault == "refuse":
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        if fault == "drop":
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return self._moto(environ, start_response)

    @property
    def files(self):
        return fsspec.filesystem("s3", use_listings_cache=False)

    def upload(self, folder, url):
        self.files.makedirs(url, exist_ok=True)
        self.files.pipe({f"{url}/{each.relative_to(folder)}": each.read_bytes() for each in folder.rglob("*.*")})
        self.requests.clear()
        return url

    def objects_read(self):
        """Since the last call. A listing is a request for the bucket itself."""
        read = {path for method, path, _ in self.requests if method == "GET" and path.strip("/").count("/")}
        self.requests.clear()
        return read


@contextmanager
def s3_server():
    """Within the block, this process and its children have its address and credentials, and no others."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3()
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "an-access-key",
        "AWS_SECRET_ACCESS_KEY": "a-secret-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        object_storage.CACHE_VARIABLE: "",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.delenv(object_storage.CACHE_VARIABLE)
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        try:
            yield s3
        finally:
            server.shutdown()
            object_storage.forget()
