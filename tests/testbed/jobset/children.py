"""The Jobs and the Service that a JobSet stands for."""

import copy
import hashlib

from tests.testbed.jobset import names


def _owned(jobset, name):
    owner = {
        "apiVersion": f"{names.GROUP}/{names.VERSION}",
        "kind": "JobSet",
        "name": jobset["metadata"]["name"],
        "uid": jobset["metadata"]["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {"name": name, "namespace": jobset["metadata"]["namespace"], "ownerReferences": [owner]}


def service(jobset):
    spec = {
        "clusterIP": "None",
        "selector": {f"{names.LABEL}jobset-name": jobset["metadata"]["name"]},
        "publishNotReadyAddresses": jobset["spec"]["network"]["publishNotReadyAddresses"],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": _owned(jobset, names.subdomain(jobset)), "spec": spec}


def jobs(jobset):
    replicated_jobs = jobset["spec"].get("replicatedJobs", [])
    slots = [(replicated, index) for replicated in replicated_jobs for index in range(replicated["replicas"])]
    return [_job(jobset, replicated, index, slots) for replicated, index in slots]


def _job(jobset, replicated, index, slots):
    template = copy.deepcopy(replicated["template"])
    given = {key: value for key, value in template.get("metadata", {}).items() if key in ("labels", "annotations")}
    metadata = {**given, **_owned(jobset, names.job(jobset, replicated["name"], index))}
    pod = template["spec"]["template"]
    marks = _marks(jobset, replicated, index, slots)
    for target in (metadata, pod.setdefault("metadata", {})):
        for kind in ("labels", "annotations"):
            target[kind] = {**target.get(kind, {}), **marks}
    if jobset["spec"]["network"]["enableDNSHostnames"]:
        pod["spec"]["subdomain"] = names.subdomain(jobset)
    spec = {**template["spec"], "suspend": jobset["spec"].get("suspend", False)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _marks(jobset, replicated, index, slots):
    group = [slot for slot in slots if slot[0]["groupName"] == replicated["groupName"]]
    key = f"{jobset['metadata']['namespace']}/{names.job(jobset, replicated['name'], index)}"
    marks = {
        "jobset-name": jobset["metadata"]["name"],
        "jobset-uid": jobset["metadata"]["uid"],
        "replicatedjob-name": replicated["name"],
        "replicatedjob-replicas": replicated["replicas"],
        "restart-attempt": jobset.get("status", {}).get("restarts", 0),
        "job-index": index,
        "job-key": hashlib.sha1(key.encode()).hexdigest(),
        "job-global-index": slots.index((replicated, index)),
        "global-replicas": len(slots),
        "group-name": replicated["groupName"],
        "group-replicas": len(group),
        "job-group-index": group.index((replicated, index)),
    }
    if "coordinator" in jobset["spec"]:
        marks["coordinator"] = names.coordinator(jobset)
    return {f"{names.LABEL}{name}": str(value) for name, value in marks.items()}
