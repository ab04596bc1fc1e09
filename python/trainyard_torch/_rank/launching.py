"""Turns the ranks that a script's own process starts into requests to its host."""

import functools
import io
import multiprocessing.context
import multiprocessing.reduction
import multiprocessing.spawn
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch.multiprocessing import ProcessRaisedException

from .._channel import Channel
from .._launch import Join, Spawn, Torchrun
from . import scheduler, script
from .patches import processes as patches
from .unsupported import unsupported

# These say which rank a process is, and where it meets the others. The script has them as under
# torchrun, in case it is the only rank, but its children have only those that it would really have.
_RANK_VARIABLES = """RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE
    ROLE_NAME ROLE_RANK ROLE_WORLD_SIZE TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE
    MASTER_ADDR MASTER_PORT""".split()

_host: Channel | None = None
# Those of them that the script has inherited or set.
_passed_on: dict[str, str] = {}
# Those that it has looked for, and would not really have found.
_looked_for: set[str] = set()


def allow(host: Channel) -> None:
    """This comes before the process is given torchrun's variables."""
    global _host
    _host = host
    _passed_on.clear()
    _passed_on.update({name: os.environ[name] for name in _RANK_VARIABLES if name in os.environ})
    _looked_for.clear()


def _may_launch() -> bool:
    return _host is not None and scheduler.current().is_own_process()


def noting_variables(putenv: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def note(name: Any, value: Any, /) -> None:
        putenv(name, value)
        if scheduler.active and os.fsdecode(name) in _RANK_VARIABLES:
            _passed_on[os.fsdecode(name)] = os.fsdecode(value)

    return note


def noting_defaults(setdefault: Callable[..., Any]) -> Callable[..., Any]:
    def note(environment: Any, key: Any, value: Any) -> Any:
        if key in _RANK_VARIABLES:
            _passed_on.setdefault(key, value)
        return setdefault(environment, key, value)

    return note


def noting_questions(ask: Callable[..., Any]) -> Callable[..., Any]:
    def note(environment: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        if key in _RANK_VARIABLES and key not in _passed_on:
            _looked_for.add(key)
        return ask(environment, key, *args, **kwargs)

    return note


def _relied_on() -> tuple[str, ...]:
    """The variables of torchrun that the script expects in its ranks, as it has seen them itself.

    One that has found an address sets none. One that has found the run's id, as Lightning does,
    takes torchrun for its launcher.
    """
    names = {"MASTER_ADDR", "MASTER_PORT"} & _looked_for
    if "TORCHELASTIC_RUN_ID" in _looked_for:
        names = set(_RANK_VARIABLES)
    return tuple(names - _passed_on.keys())


def _for_child(environment: Mapping[str, str]) -> dict[str, str]:
    """A variable that differs from the script's has been set for this child."""
    found = dict(environment)
    for name in _RANK_VARIABLES:
        if name in found and (name, found[name]) in os.environ.items():
            del found[name]
            if name in _passed_on:
                found[name] = _passed_on[name]
    return found


class _Context:
    """Stands for a `ProcessContext`. The ranks are no children of the script, so it lists none."""

    processes: tuple[()] = ()

    def pids(self) -> list[int]:
        return []

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        scheduler.flush_output()
        if failure := scheduler.current().ask(Join()):
            raise ProcessRaisedException(f"\n\n{failure}", failure.rank, 0)
        return True


class _Descriptors:
    """Stands for the child that `multiprocessing` is about to start, and collects its files."""

    DupFd = script.Inherited

    def __init__(self) -> None:
        self.all: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.all.append(descriptor)
        return len(self.all) - 1


def simulating_spawn(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def start_processes(
        fn: Callable[..., object],
        args: Any = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        # A forked child needs the script's memory, which a simulated rank does not have.
        if not _may_launch() or start_method not in ("spawn", "forkserver") or nprocs < 1:
            return original(fn, args, nprocs, join, daemon, start_method)
        pickled = io.BytesIO()
        descriptors = _Descriptors()
        multiprocessing.context.set_spawning_popen(descriptors)  # type: ignore[arg-type]
        try:
            for part in (multiprocessing.spawn.get_preparation_data("rank"), (fn, args)):
                multiprocessing.reduction.dump(part, pickled)
        finally:
            multiprocessing.context.set_spawning_popen(None)
        environment = _for_child(os.environ)
        request = Spawn(
            nprocs, environment, pickled.getvalue(), len(descriptors.all), join, _relied_on()
        )
        _launch(request, descriptors.all)
        if not join:
            return _Context()
        _Context().join()
        return None

    return start_processes


def simulating_accelerates_child(original: Callable[..., None]) -> Callable[..., None]:
    """For one process, `accelerate launch` calls `Popen`. That child would see no GPU."""

    @functools.wraps(original)
    def start(process: Any, args: Any, *rest: Any, **options: Any) -> None:
        main = getattr(sys.modules["__main__"], "__file__", None) or ""
        is_launcher = main.endswith(("/accelerate", "/accelerate/commands/launch.py"))
        if is_launcher and "ACCELERATE_MIXED_PRECISION" in (options.get("env") or ()):
            _run_as_only_rank(args, options["env"])
            # Accelerate still waits for a process.
            args = [sys.executable, "-I", "-S", "-c", ""]
        original(process, args, *rest, **options)

    return start


def _run_as_only_rank(command: list[str], environment: Mapping[str, str]) -> None:
    if not _may_launch() or command[0] != sys.executable:
        raise unsupported(
            "accelerate launch inside a rank, with MPI or DeepSpeed's launcher, or without Python. "
            "Use `trainyard-run --nproc-per-node N script.py`."
        )
    call = script.run_command, (command[1:],)
    pickled = pickle.dumps({"dir": os.getcwd()}) + pickle.dumps(call)
    _launch(Spawn(1, _for_child(environment), pickled, 0, is_joined=False), [])
    _Context().join()


def launch_agent(config: Any, entrypoint: Any, args: list[Any], **_: object) -> dict[int, None]:
    """Stands for torchrun's agent, which runs `python -u [-m] script arguments` for each rank."""
    if not _may_launch():
        raise NotImplementedError(
            "trainyard does not support torchrun or accelerate launch inside a rank. Run "
            "`trainyard-run -m accelerate.commands.launch ...` without --nproc-per-node."
        )
    is_python = entrypoint == sys.executable and args[:1] == ["-u"]
    is_first_node = not config.rdzv_configs.get("rank")
    if not is_python or not is_first_node or getattr(config, "virtual_local_rank", False):
        raise NotImplementedError(
            "trainyard does not support this use of torchrun's agent. It takes a Python script or "
            "module, simulates all nodes from the node rank 0, and has no virtual local ranks. "
            "Use `trainyard-run --nnodes N --nproc-per-node N script.py`."
        )
    variables = {"ROLE_NAME": config.role, "TORCHELASTIC_RUN_ID": config.run_id}
    address, _colon, port = config.rdzv_endpoint.rpartition(":")
    if config.rdzv_backend == "static" and address:
        variables.update(MASTER_ADDR=address, MASTER_PORT=port)
    is_module = args[1] == "-m"
    request = Torchrun(
        config.nproc_per_node,
        dict(os.environ),
        nodes=config.max_nodes,
        folder=os.getcwd(),
        command=args[2:] if is_module else args[1:],
        is_module=is_module,
        max_restarts=config.max_restarts,
        variables=variables,
        shown_local_ranks=patches.local_ranks_filter(config),
    )
    _launch(request, [])
    _Context().join()
    return dict.fromkeys(range(config.nproc_per_node))


def _launch(request: Spawn | Torchrun, descriptors: list[int]) -> None:
    assert _host
    scheduler.flush_output()
    scheduler.current().ask(request)
    _host.send_descriptors(descriptors)
