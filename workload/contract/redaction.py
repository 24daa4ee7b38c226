"""Keeps secrets out of records and logs."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "[redacted]"
# Hiding shorter values, such as "true", would garble a log and protect nothing.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW|CREDENTIAL|APIKEY|WEBHOOK|(^|_)(KEY|PAT|AUTH|AUTHORIZATION)(_|$)", re.IGNORECASE
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+(?=@)")


def looks_secret(variable: str) -> bool:
    return _SECRET_NAME.search(variable) is not None


def without_secrets(settings: Any) -> Any:
    """Hides the values of secret-looking variables, as a mapping or as Kubernetes lists them, and URLs' passwords."""
    if isinstance(settings, list):
        return [without_secrets(item) for item in settings]
    if not isinstance(settings, dict):
        return _URL_CREDENTIALS.sub(HIDDEN, settings) if isinstance(settings, str) else settings
    cleaned = {key: without_secrets(value) for key, value in settings.items()}
    if "value" in cleaned and looks_secret(str(cleaned.get("name"))):
        cleaned["value"] = HIDDEN
    if isinstance(variables := cleaned.get("env"), dict):
        cleaned["env"] = {name: HIDDEN if looks_secret(name) else value for name, value in variables.items()}
    return cleaned


class Redactor:
    def __init__(self, environ: Mapping[str, str], secret_variables: Iterable[str] = ()) -> None:
        names = {*secret_variables, *filter(looks_secret, environ)}
        pieces = {piece.strip() for name in names for piece in environ.get(name, "").splitlines()}
        self._secrets = sorted((piece for piece in pieces if len(piece) >= _SHORTEST_SECRET), key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return _URL_CREDENTIALS.sub(HIDDEN, text) if "@" in text else text

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value
