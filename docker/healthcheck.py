"""The images' health check. It uses http.client because that ignores a container's HTTP_PROXY."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ["ENDTURN_PORT"]))
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
