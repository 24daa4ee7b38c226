"""JobSet's API paths and naming rules."""

GROUP = "jobset.x-k8s.io"
VERSION = "v1alpha2"
API = f"/apis/{GROUP}/{VERSION}"
JOBSETS = f"{API}/jobsets"
LABEL = "jobset.sigs.k8s.io/"


def subdomain(jobset):
    return jobset["spec"].get("network", {}).get("subdomain") or jobset["metadata"]["name"]


def job(jobset, replicated_name, index):
    return f"{jobset['metadata']['name']}-{replicated_name}-{index}"


def coordinator(jobset):
    chosen = jobset["spec"]["coordinator"]
    job_name = job(jobset, chosen["replicatedJob"], chosen.get("jobIndex", 0))
    return f"{job_name}-{chosen.get('podIndex', 0)}.{subdomain(jobset)}"
