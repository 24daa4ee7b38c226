"""Makes each node advertise the size of a GPU machine, so that pods with realistic requests are scheduled.

A kubelet reports the host's real size but admits pods against what the API server has stored, so an admission policy
rewrites its reports.
"""

import json

from tests.testbed import layout
from tests.testbed.api import Api

ADVERTISED = {"cpu": "96", "memory": "768Gi", "ephemeral-storage": "2Ti"}
GROUP_VERSION = "admissionregistration.k8s.io/v1beta1"
API_SERVER_FLAGS = ("--feature-gates=MutatingAdmissionPolicy=true", f"--runtime-config={GROUP_VERSION}=true")


def install():
    patches = ", ".join(
        f'JSONPatch{{op: "add", path: "/status/{field}/{resource}", value: "{amount}"}}'
        for field in ("capacity", "allocatable")
        for resource, amount in ADVERTISED.items()
    )
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes/status"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": "real-node", "expression": f"request.name in {json.dumps(layout.NODES)}"}],
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": f"[{patches}]"}}],
    }
    metadata = {"name": layout.NAME}
    with Api() as api:
        api.call("POST", f"/apis/{GROUP_VERSION}/mutatingadmissionpolicies", {"metadata": metadata, "spec": policy})
        binding = {"metadata": metadata, "spec": {"policyName": layout.NAME}}
        api.call("POST", f"/apis/{GROUP_VERSION}/mutatingadmissionpolicybindings", binding)
