"""Ranks under torchrun, srun and our own spawning: CPU processes on the loopback interface."""

import os
import socket
import subprocess
import sys
from operator import attrgetter

import pytest
import torch

from lipspline import InputError
from lipspline.parallel.distributed import run_distributed
from lipspline.parallel.launch import detect_launch, get_core_count, get_local_process_count
from lipspline.parallel.shard import Shard

# Two calls, then a default group of the host program's own, then a call beside that group
PROGRAM = """
import os, torch, torch.distributed as dist
from lipspline.parallel.distributed import run_distributed
environment = dict(os.environ)
results = [run_distributed(lambda shard: shard.rank + offset, "cpu", 2) for offset in (0, 10)]
assert not dist.is_initialized() and os.environ == environment
dist.init_process_group("gloo", rank=int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]), world_size=2)
results.append(run_distributed(lambda shard: shard.size, "cpu", 2))
dist.barrier()
dist.destroy_process_group()
os.write(1, f"{results}\\n".encode())
"""
EXPECTED_OUTPUT = "[[0, 1], [10, 11], [2, 2]]\n"


@pytest.fixture(autouse=True)
def _use_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def set_variables(monkeypatch, assignments):
    for assignment in assignments.split():
        monkeypatch.setenv(*assignment.split("="))


def test_torchrun_leaves_the_default_group_to_the_host_program(port):
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *launcher.split(), "--no-python", sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, text=True, timeout=600) == EXPECTED_OUTPUT * 2


def test_srun_needs_no_task_count_per_node(port):
    step = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "SLURM_STEP_NUM_TASKS": "2", "SLURM_NNODES": "1"}
    environments = [os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    command = [sys.executable, "-c", PROGRAM]
    tasks = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE, text=True) for each in environments]
    try:
        assert [task.communicate(timeout=600)[0] for task in tasks] == [EXPECTED_OUTPUT] * 2
    finally:
        for task in tasks:
            task.kill()


def test_srun_address_and_port_come_from_the_step(monkeypatch):
    set_variables(monkeypatch, "SLURM_JOB_ID=77 SLURM_NODELIST=gpu[01-08] SLURM_STEP_NUM_TASKS=2")
    launches = []
    for step, nodes in enumerate(["gpu[03-04],other1", "other1,gpu05"]):
        set_variables(monkeypatch, f"SLURM_STEP_ID={step} SLURM_STEP_NODELIST={nodes}")
        launches.append(detect_launch())
    assert [launch.address for launch in launches] == ["gpu03", "other1"]
    assert launches[0].port != launches[1].port


def test_batch_script_without_srun_spawns_its_processes(monkeypatch):
    set_variables(monkeypatch, "SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=2 SLURM_PROCID=0 SLURM_LOCALID=0")
    assert run_distributed(attrgetter("rank", "size"), "cpu", devices=2) == [(0, 2), (1, 2)]
    assert get_local_process_count() == 1


@pytest.mark.parametrize(
    ("assignments", "allowed_count", "expected"),
    [
        ("", 64, (1, 64)),
        ("LOCAL_WORLD_SIZE=8", 64, (8, 8)),
        ("SLURM_NTASKS=8 SLURM_TASKS_PER_NODE=8", 64, (1, 64)),
        ("SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2)", 64, (8, 8)),
        ("SLURM_STEP_NUM_TASKS=8 SLURM_CPUS_PER_TASK=6", 6, (8, 6)),
        ("SLURM_STEP_NUM_TASKS=8 SLURM_CPUS_ON_NODE=64", 8, (8, 8)),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_NNODES=2 SLURM_CPUS_PER_TASK=32 LOCAL_WORLD_SIZE=8", 32, (8, 4)),
    ],
)
def test_cores_are_divided_once_between_processes(assignments, allowed_count, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(allowed_count), raising=False)
    set_variables(monkeypatch, assignments)
    assert (get_local_process_count(), get_core_count()) == expected


@pytest.mark.parametrize("size", [1, 2, 3, 7])
@pytest.mark.parametrize("item_count", [0, 1, 5, 100])
def test_shards_partition_items_evenly(item_count, size):
    shards = [Shard(rank, size, torch.device("cpu"), print) for rank in range(size)]
    slices = [range(item_count)[shard.get_slice(item_count)] for shard in shards]
    assert [item for items in slices for item in items] == list(range(item_count))
    assert max(map(len, slices)) - min(map(len, slices)) <= 1


@pytest.mark.parametrize(
    ("assignments", "options", "message"),
    [
        ("", {"devices": 0}, "at least 1"),
        ("", {"devices": 100_000}, "this machine has"),
        ("", {"num_nodes": 2}, "MASTER_ADDR"),
        ("SLURM_STEP_NUM_TASKS=4", {"devices": 2}, "started 4 processes"),
        ("SLURM_STEP_NUM_TASKS=2", {"num_nodes": 2}, "--ntasks-per-node 1"),
    ],
)
def test_impossible_device_requests_are_refused(monkeypatch, assignments, options, message):
    set_variables(monkeypatch, assignments)
    with pytest.raises(InputError, match=message):
        run_distributed(print, **options)
