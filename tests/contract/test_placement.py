import pytest

from workload.contract.errors import UsageError
from workload.contract.placement import Placement, read_placement

TWO = {"COORDINATOR_ADDRESS": "head", "NUM_NODES": "2", "NODE_RANK": "1"}
TORCHRUN = {
    "RANK": "5",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "8",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "7",
}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, Placement()),
        ({"NUM_DEVICES": "auto", "NODE_RANK": ""}, Placement()),
        (TWO, Placement(1, 2, "head", 29500)),
        (TWO | {"MASTER_PORT": "1234", "NUM_DEVICES": " 8\r"}, Placement(1, 2, "head", 1234, 8)),
        (TWO | {"COORDINATOR_ADDRESS": "[fd00::1]:99"}, Placement(1, 2, "fd00::1", 99)),
        (TWO | {"COORDINATOR_ADDRESS": "fd00::1"}, Placement(1, 2, "fd00::1", 29500)),
        (
            TWO
            | {
                "NODE_RANK": "",
                "NUM_NODES": "8",
                "JOB_INDEX": "1",
                "PROCESSES_IN_JOB": "4",
                "JOB_COMPLETION_INDEX": "3",
            },
            Placement(7, 8, "head", 29500),
        ),
        (TORCHRUN, Placement(1, 2, "head", 7, launcher_procs=4, launcher_local_rank=1)),
    ],
)
def test_the_variables_place_a_node(environ, expected):
    assert read_placement(environ) == expected


@pytest.mark.parametrize(
    ("environ", "named"),
    [
        ({"COORDINATOR_ADDRESS": "head"}, "NUM_NODES is not set"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "NUM_NODES is not set"),
        ({"NUM_NODES": "2", "NODE_RANK": "0"}, "COORDINATOR_ADDRESS is not set"),
        (TWO | {"NODE_RANK": ""}, "NODE_RANK is not set"),
        (TWO | {"NODE_RANK": "2"}, "ends at 1"),
        (TWO | {"NODE_RANK": "$(JOB_COMPLETION_INDEX)"}, "fieldRef"),
        (TWO | {"NUM_NODES": "0"}, "NUM_NODES is '0'"),
        (TWO | {"NUM_DEVICES": "many"}, "NUM_DEVICES is 'many'"),
        (TWO | {"COORDINATOR_ADDRESS": "head:1", "MASTER_PORT": "2"}, "MASTER_PORT is 2"),
        (TWO | {"COORDINATOR_ADDRESS": "tcp://head:1"}, "host or host:port"),
        (TWO | {"JOB_INDEX": "0", "PROCESSES_IN_JOB": "2", "JOB_COMPLETION_INDEX": "0"}, "NODE_RANK is 1"),
        (TWO | {"NODE_RANK": "", "JOB_INDEX": "1", "JOB_COMPLETION_INDEX": "0"}, "PROCESSES_IN_JOB"),
        ({"LOCAL_RANK": "0"}, "but not RANK"),
        (TORCHRUN | {"NUM_NODES": "3"}, "torchrun makes it 2"),
    ],
)
def test_missing_or_contradictory_variables_are_never_a_world_of_one(environ, named):
    with pytest.raises(UsageError, match=named):
        read_placement(environ)
