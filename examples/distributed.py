"""Train on one device, several, or several hosts. Run it again to resume after any failure.

Each host runs it with its own --host. All must see the model's folder.
"""

import argparse
from pathlib import Path

import jax

import hipjax as hj


def main(folder, output, config, phases=None, callback=None):
    mesh, key = jax.make_mesh((jax.device_count(),), ("images",)), jax.random.key(0)
    share = hj.io.find(folder)[jax.process_index() :: jax.process_count()]
    checkpoint = output.with_suffix(".checkpoint")
    start, history = hj.load(checkpoint) if checkpoint.exists() else (None, None)

    def keep(model, history):
        if jax.process_index() == 0:
            hj.save(checkpoint, (model, history))
        if callback is not None:
            callback(model, history)

    images = hj.io.open_folder(*share, grey=True)
    options = {"phases": phases, "start": start, "history": history, "callback": keep}
    model, _ = hj.fit(key, images, config, mesh=mesh, **options)
    if jax.process_index() == 0:
        hj.save(output, model)
        checkpoint.unlink()


def join(address, hosts, host):
    jax.distributed.initialize(
        address,
        hosts,
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=20,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--coordinator", help="host 0's ADDRESS:PORT, if there are several hosts")
    parser.add_argument("--hosts", type=int, default=1)
    parser.add_argument("--host", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.coordinator:
        join(arguments.coordinator, arguments.hosts, arguments.host)
    main(arguments.folder, arguments.output, hj.Config())
