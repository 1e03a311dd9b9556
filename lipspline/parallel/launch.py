"""What torchrun, SLURM or our own spawning tells a process about itself through the environment."""

import os
import re
from typing import NamedTuple

_FIRST_PORT = 15_000
_PORT_COUNT = 15_000  # ends below Linux's ephemeral ports
_PORTS_PER_JOB = 61  # prime, so that concurrent steps of neighbouring jobs rarely collide


class Launch(NamedTuple):
    """This process's position among those that a launcher started, and where rank 0 listens."""

    rank: int
    local_rank: int
    world_size: int
    address: str
    port: int


def _get_integer(name: str) -> int:
    """Read an environment variable; 0 if it is unset."""
    return int(os.environ.get(name) or 0)


def is_main_process() -> bool:
    """False on those ranks and nodes that should neither print nor write."""
    ranks = (os.environ.get(name) for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))
    return next(filter(None, ranks), "0") == "0"


def get_slurm_task_count() -> int:
    """Count the tasks of this srun step. The script of sbatch or salloc counts as 1."""
    in_step = "SLURM_STEP_ID" in os.environ
    return _get_integer("SLURM_STEP_NUM_TASKS") or (in_step and _get_integer("SLURM_NTASKS")) or 1


def get_slurm_tasks_per_node() -> int:
    """Count the tasks of this srun step on its fullest node."""
    task_count = get_slurm_task_count()
    # One count for each node, as in "8(x2),4"
    node_counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    even_count = -(-task_count // (_get_integer("SLURM_NNODES") or 1))
    return min(task_count, max(map(int, re.findall(r"(?:^|,)(\d+)", node_counts)), default=even_count))


def _get_slurm_address() -> str:
    """Name the first node of this step, which need not be the job's first: "gpu[03-04],a1" gives "gpu03"."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).split(",")[0]


def detect_launch() -> Launch | None:
    """Describe the processes of torchrun or srun, if either started several."""
    address = os.environ.get("MASTER_ADDR", "")
    port = _get_integer("MASTER_PORT")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        world_size = _get_integer("WORLD_SIZE")
        launch = Launch(_get_integer("RANK"), _get_integer("LOCAL_RANK"), world_size, address, port)
    else:
        step_number = _get_integer("SLURM_JOB_ID") * _PORTS_PER_JOB + _get_integer("SLURM_STEP_ID")
        launch = Launch(
            _get_integer("SLURM_PROCID"),
            _get_integer("SLURM_LOCALID"),
            get_slurm_task_count(),
            address or _get_slurm_address(),
            port or _FIRST_PORT + step_number % _PORT_COUNT,
        )
    return launch if launch.world_size > 1 else None


def detect_nodes(node_count: int) -> Launch | None:
    """Describe one process on each of `node_count` nodes that were started by hand."""
    if not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        return None
    return Launch(
        _get_integer("NODE_RANK"), 0, node_count, os.environ["MASTER_ADDR"], _get_integer("MASTER_PORT")
    )


def set_local_world_size(process_count: int) -> None:
    """Tell a spawned process how many share its machine, as torchrun does."""
    os.environ["LOCAL_WORLD_SIZE"] = str(process_count)


def get_local_process_count() -> int:
    return _get_integer("LOCAL_WORLD_SIZE") or get_slurm_tasks_per_node()


def get_core_count() -> int:
    """Count this process's fraction of the machine's cores."""
    allowed_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if _get_integer("LOCAL_WORLD_SIZE") or get_slurm_task_count() == 1:
        return max(1, allowed_count // get_local_process_count())
    # srun may or may not have pinned each task to its cores.
    even_count = (_get_integer("SLURM_CPUS_ON_NODE") or allowed_count) // get_local_process_count()
    return max(1, min(allowed_count, _get_integer("SLURM_CPUS_PER_TASK") or even_count))
