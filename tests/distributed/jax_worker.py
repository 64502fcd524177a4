"""One process of the JAX tests, with two devices of its own."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from support import agreement, problem
from support.jax_runs import initial_params, loss_fn

import halfstep

rank, folder, address = int(sys.argv[1]), Path(sys.argv[2]), f"127.0.0.1:{sys.argv[3]}"
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))


def play(scenario):
    specs = [jax.P("model"), jax.P()]
    params = [
        jax.device_put(np.array(p), jax.NamedSharding(mesh, s))
        for p, s in zip(initial_params(), specs, strict=True)
    ]
    optimizer = optax.sgd(problem.LEARNING_RATE)
    trainer = halfstep.jax.Trainer(
        loss_fn, params, optimizer, rule=scenario.rule, **scenario.options
    )
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))

    def step(data):
        trainer.step(agreement.part(data, rank))
        trainer.load_state_dict(trainer.state_dict())

    outcome = agreement.play(scenario, step, trainer.status, lambda: whole(trainer.params))
    return outcome | {"compilations": trainer.compilations}


results = {name: play(scenario) for name, scenario in agreement.SCENARIOS.items()}
(folder / f"{rank}.json").write_text(json.dumps(results))
jax.distributed.shutdown()
