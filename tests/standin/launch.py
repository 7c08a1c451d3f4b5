"""Starts child processes, MPI ranks included, in which the stand-in is active."""

import os
import shutil
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
BYTECODE = Path("~/.cache/tensorrt_llm_ext/bytecode").expanduser()

SETTINGS = {
    "TRT_LLM_NO_LIB_INIT": "1",
    "TLLM_NUMA_AWARE_WORKER_AFFINITY": "0",
    # Upstream compiles a few helpers, which would take longer than the tests that use them.
    "TORCHDYNAMO_DISABLE": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_ALLOW_RUN_AS_ROOT": "1",
    "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_accelerator": "null",
    # Ranks outnumber cores, so one that waits must sleep.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_threads_pthreads_yield_strategy": "nanosleep",
    "OMPI_MCA_threads_pthreads_nanosleep_time": "500000",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def source_root():
    """The folder that holds upstream's `tensorrt_llm/` and `triton_kernels/`, or None."""
    root = Path(os.environ.get("TRTLLM_SOURCE") or "~/.cache/tensorrt_llm_ext/TensorRT-LLM").expanduser()
    return root.resolve() if (root / "tensorrt_llm" / "__init__.py").is_file() else None


def environment():
    """A whole environment in which every Python interpreter starts with the stand-in active."""
    env = {**os.environ, **SETTINGS, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    env["TOKENIZERS_PARALLELISM"] = "false"
    _prepend(env, "PYTHONPATH", _HERE / "site", _HERE.parents[1])
    _prepend(env, "PATH", Path(sys.executable).parent)
    if root := source_root():
        env["TRTLLM_SOURCE"] = str(root)
    return env


def command(argv, ranks=None, spawns=False):
    """`argv`, under mpirun if `ranks` is given. Pass `spawns` if the process starts MPI workers."""
    argv = [str(part) for part in argv]
    if ranks:
        mpirun = shutil.which("mpirun", path=environment()["PATH"]) or "mpirun"
        argv = [mpirun, "-n", str(ranks), *argv]
    if spawns:
        # Spawned ranks need TCP, and Open MPI listens on every address: leave it only loopback.
        unshare = ["unshare", "--net"] + (["--map-root-user"] if os.geteuid() else [])
        argv = [*unshare, sys.executable, "-I", str(_HERE / "loopback.py"), *argv]
    return argv


def _prepend(env, name, *folders):
    parts = [*map(str, folders), *env.get(name, "").split(os.pathsep)]
    env[name] = os.pathsep.join(dict.fromkeys(filter(None, parts)))
