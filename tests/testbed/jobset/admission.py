"""The defaults that JobSet's webhooks apply and the objects that they refuse. Like them, it ignores the pod spec."""

import copy
import re

from tests.testbed.jobset import names

MUTABLE_WHILE_SUSPENDED = {
    "metadata": ("labels", "annotations"),
    "spec": ("nodeSelector", "tolerations", "schedulingGates"),
}
JOB_FAILURE_REASONS = {
    "BackoffLimitExceeded",
    "DeadlineExceeded",
    "FailedIndexes",
    "MaxFailedIndexesExceeded",
    "PodFailurePolicy",
}
ACTIONS = {"FailJobSet", "RestartJobSet", "RestartJobSetAndIgnoreMaxRestarts"}
LONGEST_LABEL = 63
_DNS_1035 = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
_RULE_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_,:]{0,126}[A-Za-z0-9_])?")


def with_defaults(spec):
    spec = copy.deepcopy(spec)
    spec.setdefault("successPolicy", {"operator": "All"})
    spec.setdefault("startupPolicy", {"startupPolicyOrder": "AnyOrder"})
    spec["network"] = {"enableDNSHostnames": True, "publishNotReadyAddresses": True, **spec.get("network", {})}
    for replicated in spec.get("replicatedJobs", []):
        job = replicated.setdefault("template", {}).setdefault("spec", {})
        job.setdefault("completionMode", "Indexed")
        job.setdefault("template", {}).setdefault("spec", {}).setdefault("restartPolicy", "OnFailure")
    for number, rule in enumerate(spec.get("failurePolicy", {}).get("rules", [])):
        rule["name"] = rule.get("name") or f"failurePolicyRule{number}"
    return spec


def creation_errors(jobset):
    """Every reason to refuse a new JobSet, each as (field, message)."""
    checks = (_name_errors, _coordinator_errors, _policy_errors, _unsupported)
    return [error for check in checks for error in check(jobset)]


def update_errors(old, new):
    suspended = old["spec"].get("suspend") or new["spec"].get("suspend")
    before, after = (_without_mutable_fields(item["spec"]) if suspended else item["spec"] for item in (old, new))
    fixed = ("replicatedJobs", "network", "failurePolicy", "successPolicy", "managedBy")
    return [(f"spec.{field}", "field is immutable") for field in fixed if before.get(field) != after.get(field)]


def _without_mutable_fields(spec):
    spec = copy.deepcopy(spec)
    for replicated in spec.get("replicatedJobs", []):
        pod = replicated["template"]["spec"]["template"]
        for part, fields in MUTABLE_WHILE_SUSPENDED.items():
            pod[part] = {key: value for key, value in pod.get(part, {}).items() if key not in fields}
    return spec


def _label_errors(field, what, value):
    if len(value) > LONGEST_LABEL:
        yield field, f"{what} {value!r} must be no more than {LONGEST_LABEL} characters"
    if not _DNS_1035.fullmatch(value):
        yield field, f"{what} {value!r} must be a DNS-1035 label"


def _replicated_jobs(jobset):
    return jobset["spec"].get("replicatedJobs", [])


def _name_errors(jobset):
    if subdomain := jobset["spec"]["network"].get("subdomain"):
        yield from _label_errors("spec.network.subdomain", "the subdomain", subdomain)
    seen = set()
    for number, replicated in enumerate(_replicated_jobs(jobset)):
        field = f"spec.replicatedJobs[{number}]"
        if replicated["name"] in seen:
            yield f"{field}.name", f"{replicated['name']!r} is used twice"
        seen.add(replicated["name"])
        yield from _label_errors(f"{field}.groupName", "the group name", replicated["groupName"])
        last_job = names.job(jobset, replicated["name"], max(replicated["replicas"] - 1, 0))
        yield from _label_errors(f"{field}.name", "the job name", last_job)
        job = replicated["template"]["spec"]
        if job["completionMode"] == "Indexed" and job.get("completions"):
            yield from _label_errors(f"{field}.name", "the pod name", f"{last_job}-{job['completions'] - 1}-abcde")


def _coordinator_errors(jobset):
    if not (chosen := jobset["spec"].get("coordinator")):
        return
    field = "spec.coordinator"
    replicated = next((item for item in _replicated_jobs(jobset) if item["name"] == chosen["replicatedJob"]), None)
    if not replicated:
        yield field, f"replicated job {chosen['replicatedJob']!r} does not exist"
        return
    job = replicated["template"]["spec"]
    if not 0 <= chosen.get("jobIndex", 0) < replicated["replicas"]:
        yield field, "the job index is out of range"
    if job["completionMode"] != "Indexed" or not 0 <= chosen.get("podIndex", 0) < job.get("completions", 0):
        yield field, "the pod index is not one of an Indexed job's completions"
    if len(endpoint := names.coordinator(jobset)) > LONGEST_LABEL:
        yield field, f"the label value {endpoint!r} must be no more than {LONGEST_LABEL} characters"


def _policy_errors(jobset):
    known = {replicated["name"] for replicated in _replicated_jobs(jobset)}
    rules = jobset["spec"].get("failurePolicy", {}).get("rules", [])
    by_field = {f"spec.failurePolicy.rules[{number}]": rule for number, rule in enumerate(rules)}
    for field, policy in {"spec.successPolicy": jobset["spec"]["successPolicy"], **by_field}.items():
        for target in sorted(set(policy.get("targetReplicatedJobs", [])) - known):
            yield f"{field}.targetReplicatedJobs", f"replicated job {target!r} does not exist"
    for field, rule in by_field.items():
        if not _RULE_NAME.fullmatch(rule["name"]):
            yield f"{field}.name", f"{rule['name']!r} must match {_RULE_NAME.pattern}"
        if sum(other["name"] == rule["name"] for other in rules) > 1:
            yield f"{field}.name", f"{rule['name']!r} is used twice"
        if rule.get("action") not in ACTIONS:
            yield f"{field}.action", f"{rule.get('action')!r} is unknown or needs a feature gate"
        for reason in sorted(set(rule.get("onJobFailureReasons", [])) - JOB_FAILURE_REASONS):
            yield f"{field}.onJobFailureReasons", f"{reason!r} is not a job failure reason"


def _unsupported(jobset):
    """Refused rather than ignored, so that no test passes on behaviour that the stand-in lacks."""
    spec = jobset["spec"]
    used = {
        "spec.replicatedJobs.dependsOn": any(item.get("dependsOn") for item in _replicated_jobs(jobset)),
        "spec.startupPolicy": spec["startupPolicy"].get("startupPolicyOrder") == "InOrder",
        "spec.volumeClaimPolicies": spec.get("volumeClaimPolicies"),
        "spec.failurePolicy.restartStrategy": spec.get("failurePolicy", {}).get("restartStrategy") == "InPlaceRestart",
    }
    return [(field, "the JobSet stand-in does not implement this") for field, value in used.items() if value]
