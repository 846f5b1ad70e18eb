"""The processes of one job, one for each device. Lightning starts or finds them; every stage then shards them."""

import atexit
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from smart_solver.config import ChatSettings
from smart_solver.errors import InputError, StageError
from smart_solver.runtime.processes import (
    LEADER_VARIABLE,
    RANK_VARIABLES,
    become_rank,
    clean_up_now,
    end_with_leader,
    is_lead,
    slurm_tasks,
)

log = logging.getLogger(__name__)


PATIENCE = timedelta(days=7)
"""One rank's captions can end hours after another's. A rank that fails is noticed at once all the same."""
FAILED = "smart-solver/failed"
"""The key, in the store that the ranks met through, that a failing rank sets."""
WATCH_SECONDS = 0.5
CONNECT_SECONDS = 180
NOT_CONNECTED = (
    "The ranks have not reached each other yet. Check that all of them started, and that MASTER_ADDR and its port are "
    "open between the nodes. NCCL_DEBUG=INFO shows what NCCL tries. NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME name "
    "the network to use; without the latter, Gloo takes the host name's address, which is often 127.0.1.1."
)


@dataclass(frozen=True)
class Ranks:
    """The default is a process that works alone."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    per_node: int = 1
    environment: Any = None
    """Lightning's ClusterEnvironment."""
    group: Any = None
    step: int = 1
    """Every so many ranks take a shard, and the others wait."""

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    @property
    def working(self) -> int:
        return self.size // self.step

    def sharing(self, work: object) -> "Ranks":
        """The ranks that share the work with these settings. An engine takes all of a node's devices at once."""
        return replace(self, step=self.per_node) if isinstance(work, ChatSettings) and work.starts_engine else self

    def shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Each item goes to exactly one rank."""
        return items[:0] if self.rank % self.step else items[self.rank // self.step :: self.working]

    def all_gather[Item](self, item: Item) -> list[Item]:
        """Every rank's item, in order of rank. All ranks must call it, and it waits until they have."""
        if self.size == 1:
            return [item]
        items = [item] * self.size
        try:
            distributed.all_gather_object(items, item, group=self.group)
        except RuntimeError as error:
            raise StageError(f"rank {self.rank} lost the job's other processes; run the command again") from error
        return items

    def all_gather_shards[Item](self, own: Sequence[Item]) -> list[Item]:
        """From each rank's results for its `shard`, all of them in the items' order."""
        shards = self.all_gather(own)[:: self.step]
        return [shards[at % self.working][at // self.working] for at in range(sum(map(len, shards)))]

    def barrier(self) -> None:
        """Waits until every rank has come here."""
        self.all_gather(None)


ALONE = Ranks()


@cache
def join_ranks(gpu: bool, devices: int) -> Ranks:
    """Joins the processes that torchrun, `fabric run` or srun started, or else repeats the command on `devices`."""
    elastic = "TORCHELASTIC_RUN_ID" in os.environ
    slurm = slurm_tasks() > 1
    size = devices
    if elastic:
        size = int(os.environ["WORLD_SIZE"])
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
    elif slurm:
        size = slurm_tasks()
        devices = size // int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1)
    if size == 1:
        return ALONE
    if gpu and devices > torch.cuda.device_count():
        raise InputError(
            f"{devices} processes on this machine need a GPU each, and it shows {torch.cuda.device_count()}"
        )
    return _connect(gpu, devices, size, _environment(elastic, slurm))


def quiet_lightning() -> None:
    """Its advice on loaders, modes and unused devices does not apply here."""
    warnings.filterwarnings("ignore", module="lightning")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def _environment(elastic: bool, slurm: bool) -> Any:
    from lightning.fabric.plugins.environments.lightning import LightningEnvironment
    from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
    from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

    if elastic:
        return TorchElasticEnvironment()
    if slurm:  # Its own requeueing would keep a second kind of checkpoint. A requeued job goes on from the run's.
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise InputError("under SLURM, ask for tasks with --ntasks-per-node=N, one for each GPU, not with --ntasks")
        return SLURMEnvironment(auto_requeue=False)
    if is_lead():  # Lightning would take another job's leftovers for a launcher's.
        for name in list(filter(RANK_VARIABLES.fullmatch, os.environ)):
            if name != "MASTER_PORT":
                del os.environ[name]
    os.environ.setdefault(LEADER_VARIABLE, str(os.getpid()))
    if sys.platform == "linux":  # The ranks share a machine, so nothing need listen on its network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    end_with_leader()
    return LightningEnvironment()


def _connect(gpu: bool, devices: int, size: int, environment: Any) -> Ranks:
    from lightning.fabric import Fabric

    quiet_lightning()
    hint = threading.Timer(CONNECT_SECONDS, log.warning, [NOT_CONNECTED])
    hint.daemon = True
    hint.start()
    if os.environ.get("LT_CLI_USED") == "1":  # `fabric run` has chosen all of it.
        if (Fabric().device.type == "cuda") != gpu:
            raise InputError("`fabric run --accelerator` and the setting `device` disagree; set both alike")
    else:
        kind = "cuda" if gpu else "cpu"
        Fabric(
            accelerator=kind, strategy="ddp", devices=devices, num_nodes=size // devices, plugins=[environment]
        ).launch()
    _end_together(distributed.group.WORLD.get_group_store())  # type: ignore[union-attr]
    group = distributed.new_group(backend="gloo", timeout=PATIENCE)
    hint.cancel()
    return Ranks(distributed.get_rank(), size, environment.local_rank(), devices, environment, group)


def _end_together(store: Any) -> None:
    """A rank that is waiting inside NCCL, or is hours from its next barrier, would not notice that another failed."""
    done = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # The lead holds the store, and may finish first.
            while not done.wait(WATCH_SECONDS):
                if store.check([FAILED]):
                    print(f"Error: rank {store.get(FAILED).decode()} failed, so this one ends too.", file=sys.stderr)
                    linger()
                    clean_up_now()
                    os._exit(1)

    def linger() -> None:
        """Keeps the store alive until every rank has had a look."""
        if distributed.get_rank() == 0:
            time.sleep(3 * WATCH_SECONDS)

    def alarm() -> None:
        done.set()
        store.set(FAILED, str(distributed.get_rank()))
        linger()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    atexit.register(watcher.join)
    atexit.register(done.set)
    become_rank(alarm)
