"""Two long-lived processes in which the tests run torch's trainers, alone or as ranks.

A trainer leaves global state behind, so it cannot run in the tests' own process. Importing one
takes far longer than any check does, so the checks share these processes, which are cleaned after
each.
"""

import multiprocessing
import os
import socket
import sys
import traceback
import warnings
from multiprocessing.connection import wait
from unittest import mock

import pytest

from tests.helpers import free_port

TIMEOUT_SECONDS = 600  # it only turns a hang into a failure
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class TrainerProcesses:
    """Runs module-level functions in other processes, which start when they are first needed.

    pytest does not rewrite the assertions there, so each should have a message.
    """

    def __init__(self):
        self._processes = []
        self._connections = []

    def run_alone(self, function, *arguments):
        """Call a function in one process that has no launcher, and return its result."""
        (result,) = self._run([{}], function, arguments)
        return result

    def run_on_ranks(self, world_size, function, *arguments):
        """Call a function on each rank, and return the results in the order of the ranks.

        As under torchrun, it is for the function to start the process group.
        """
        port = free_port()
        environments = [_torchrun_variables(rank, world_size, port) for rank in range(world_size)]
        return self._run(environments, function, arguments)

    def close(self):
        """Let the processes end, and check that they do so cleanly."""
        for connection in self._connections:
            connection.send(None)
        for process in self._processes:
            process.join(TIMEOUT_SECONDS)
        exit_codes = [process.exitcode for process in self._processes]
        self._kill()
        assert exit_codes == [0] * len(exit_codes)

    def _run(self, environments, function, arguments):
        while len(self._processes) < len(environments):
            self._start_process()
        connections = self._connections[: len(environments)]
        try:
            for connection, environment in zip(connections, environments, strict=True):
                connection.send((environment, function, arguments))
            return _receive_results(connections)
        except BaseException:
            self._kill()  # a rank may be waiting for the one that failed
            raise

    def _start_process(self):
        context = multiprocessing.get_context("spawn")
        connection, child_connection = context.Pipe()
        process = context.Process(target=_serve, args=[child_connection])
        process.start()
        child_connection.close()
        self._processes.append(process)
        self._connections.append(connection)

    def _kill(self):
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            process.join()
            connection.close()
        self._processes = []
        self._connections = []


def reset_accelerate():
    """Make Accelerate forget its device and ranks, which it keeps for the whole process."""
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def _torchrun_variables(rank, world_size, port):
    """Return the environment that torchrun gives a rank on one machine, bound to loopback."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "TORCHELASTIC_RUN_ID": "none",  # without it, Lightning would launch ranks of its own
    }


def _receive_results(connections):
    """Return each process's result, or fail as soon as any process does."""
    results = {}
    while waiting := [connection for connection in connections if connection not in results]:
        ready = wait(waiting, TIMEOUT_SECONDS)
        assert ready, "the processes hang"
        for connection in ready:
            error, results[connection] = connection.recv()
            if error:
                pytest.fail(f"in process {connections.index(connection)}:\n{error}", pytrace=False)
    return [results[connection] for connection in connections]


def _serve(connection):
    """Answer each request with a traceback or a result, until None comes."""
    # A spawned process would spawn its DataLoader's workers too, which a script does not.
    multiprocessing.set_start_method(None, force=True)
    os.environ.update(OFFLINE)
    for environment, function, arguments in iter(connection.recv, None):
        try:
            result = _call_and_clean_up(environment, function, arguments)
        except BaseException:
            connection.send((traceback.format_exc(), None))
        else:
            connection.send((None, result))


def _call_and_clean_up(environment, function, arguments):
    import torch.distributed

    with mock.patch.dict(os.environ, environment), warnings.catch_warnings():
        result = function(*arguments)
    if "RANK" in environment:
        torch.distributed.barrier()  # it also fails if the function never joined the other ranks
        torch.distributed.destroy_process_group()
    reset_accelerate()
    return result
