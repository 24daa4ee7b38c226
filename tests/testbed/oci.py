"""The OCI image folder in the cache, where built images wait to be loaded. Images share their blobs."""

import json

from tests.testbed import layout

FOLDER = layout.CACHE / "images"
NAME_KEY = "org.opencontainers.image.ref.name"


def blob(digest):
    return FOLDER / "blobs" / digest.replace(":", "/")


def _read(descriptor):
    return json.loads(blob(descriptor["digest"]).read_text())


def _index():
    path = FOLDER / "index.json"
    return json.loads(path.read_text()) if path.exists() else {"schemaVersion": 2, "manifests": []}


def _named():
    return {
        item["annotations"][NAME_KEY]: item for item in _index()["manifests"] if NAME_KEY in item.get("annotations", {})
    }


def has(name):
    return name in _named()


def descriptor(name):
    return _named()[name]


def digests(manifest_descriptor):
    manifest = _read(manifest_descriptor)
    return {item["digest"] for item in (manifest_descriptor, manifest["config"], *manifest["layers"])}


def config(name):
    return _read(_read(descriptor(name))["config"])["config"]


def take_layers(folder):
    """Move in the layers of an image that was pushed to a plain folder."""
    for layer in json.loads((folder / "manifest.json").read_text())["layers"]:
        target = blob(layer["digest"])
        target.parent.mkdir(parents=True, exist_ok=True)
        (folder / target.name).replace(target)


def drop_replaced_images():
    kept = list(_named().values())
    (FOLDER / "index.json").write_text(json.dumps({**_index(), "manifests": kept}))
    needed = {blob(digest) for item in kept for digest in digests(item)}
    for path in set(FOLDER.glob("blobs/*/*")) - needed:
        path.unlink()
