"""Small pods for the tests of the test bed and of the JobSet stand-in."""


def pod_spec(image, script, **container):
    main = {"name": "main", "image": image, "command": ["bash", "-ec", script], **container}
    return {"containers": [main], "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}


def pod(name, spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
