"""`modelzoo serve`."""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from modelzoo.common.arguments import Parser, whole_number
from modelzoo.console import log
from modelzoo.errors import InputError

EXAMPLES = """examples:
  modelzoo serve                       then: modelzoo run gpt2 --cs_ip localhost
  MODELZOO_TOKEN=... modelzoo serve --host 0.0.0.0 --tls_cert cert.pem --tls_key key.pem

A client sets MODELZOO_TOKEN to the same token, and MODELZOO_TLS_CA to the certificate."""


def main(argv: Sequence[str]) -> None:
    parser = Parser("modelzoo serve", description="Be the emulated system, for runs with --cs_ip.", epilog=EXAMPLES)
    parser.add_argument(
        "target_device", nargs="?", type=str.upper, choices=("CPU", "GPU"), help="by default a GPU if there is one"
    )
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on; any but loopback needs MODELZOO_TOKEN"
    )
    parser.add_argument("--port", type=whole_number, default=9000, help="the default is 9000; 0 takes a free one")
    parser.add_argument("--system", default="cs2", metavar="NAME", help="cs1, cs2 (the default), cs3 or a YAML file")
    parser.add_argument("--weight_store", type=Path, metavar="DIR", help="keep weights and optimizer state on disk")
    parser.add_argument(
        "--job_memory_gb", type=float, metavar="GB", help="the memory that a job may use; by default 90%% of all"
    )
    parser.add_argument("--tls_cert", type=Path, metavar="FILE", help="a PEM certificate, to use TLS")
    parser.add_argument("--tls_key", type=Path, metavar="FILE", help="its private key")
    args = parser.parse_args(argv)
    if not 0 <= args.port < 1 << 16:
        raise InputError(f"--port must be from 0 to 65535, not {args.port}.")
    if args.job_memory_gb is not None and not 0.1 <= args.job_memory_gb <= 1e6:
        raise InputError(f"--job_memory_gb must be from 0.1 to 1,000,000, not {args.job_memory_gb:g}.")
    files = (args.tls_key, args.tls_cert)
    if any(files) and not all(file and file.is_file() for file in files):
        raise InputError("TLS needs both --tls_cert and --tls_key, and each must be a file.")

    from modelzoo.common.params.system_file import read_system
    from modelzoo.common.pytorch.optim.from_params import OPTIMIZERS
    from modelzoo.device import open_device
    from modelzoo.device.emulator.remote.server import Server, torch_optimizers
    from modelzoo.device.emulator.remote.wire import TOKEN_VARIABLE

    system, device = (
        read_system(args.system),
        open_device("CPU" if args.weight_store and not args.target_device else args.target_device),
    )
    if args.weight_store and device.name != "CPU":
        raise InputError("--weight_store works on the CPU only. Leave one out.")
    optimizers = [*OPTIMIZERS.values(), *torch_optimizers()]
    job_memory_bytes = args.job_memory_gb and int(args.job_memory_gb * 1e9)
    server = Server(
        system, optimizers, device.host, os.environ.get(TOKEN_VARIABLE), args.weight_store, job_memory_bytes
    )
    tls = (args.tls_key.read_bytes(), args.tls_cert.read_bytes()) if any(files) else None
    port = server.start(args.host, args.port, tls)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        log.info("An emulated %s on the %s, listening on %s:%d", system.name, device.name, args.host, port)
        server.wait()
    server.stop()
