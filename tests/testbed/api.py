"""A small JSON client of the bed's own API server, for the places where starting kubectl each time is too slow."""

import http.client
import json
import ssl

from tests.testbed import credentials, layout


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


FAILURES = (ApiError, OSError, http.client.HTTPException)


class Api:
    """One kept-alive connection, so each thread needs its own instance."""

    def __init__(self, timeout=30):
        context = ssl.create_default_context(cafile=credentials.CERTIFICATE)
        self._connection = http.client.HTTPSConnection(layout.HUB_ADDRESS, context=context, timeout=timeout)
        self._token = credentials.component_token()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()

    def _send(self, method, path, body=None):
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        try:
            self._connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = self._connection.getresponse()
        except FAILURES:
            self._connection.close()
            raise
        if response.status >= 400:
            text = response.read().decode()
            raise ApiError(response.status, json.loads(text).get("message") if text.startswith("{") else text)
        return response

    def call(self, method, path, body=None):
        text = self._send(method, path, body).read().decode()
        return json.loads(text) if text.startswith("{") else text

    def find(self, path):
        """The object at `path`, or None if there is none."""
        try:
            return self.call("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def answers(self, path):
        try:
            self.call("GET", path)
        except FAILURES:
            return False
        return True

    def watch(self, path):
        for line in self._send("GET", path):
            yield json.loads(line)
