"""The images' health check: exits with 0 if the server in this container is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

address = "127.0.0.1", int(os.environ["PCIR_PORT"])
if os.environ.get("PCIR_TLS_CERT"):
    # The certificate names the service, not loopback, and nothing secret is sent.
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection: HTTPConnection = HTTPSConnection(*address, timeout=5, context=context)
else:
    connection = HTTPConnection(*address, timeout=5)
try:
    connection.request("GET", "/readyz")
    sys.exit(connection.getresponse().status != 200)
except OSError as error:
    sys.exit(f"The server is not ready: {error}")
