import jax
import jax.numpy as jnp
import numpy as np
import optax

import halfstep
from support import problem
from support.front_ends import Run


def save_tree(folder, tree):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)


def load_tree(folder, like):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "checkpoint", like)


def copies(tree):
    def data(leaf):
        is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return [np.array(data(leaf)) for leaf in jax.tree.leaves(tree)]


def initial_params(dtype="float32"):
    return [jnp.asarray(problem.KERNEL, dtype), jnp.asarray(problem.BIAS, dtype)]


def initial_branches():
    kernels = [jnp.asarray(problem.KERNEL[columns]) for columns in problem.BRANCHES.values()]
    return [*kernels, jnp.asarray(problem.BIAS)]


def loss_of_branches(params, batch, key=None):
    """The dense layer as a sum of three, each on its own columns. It is left to autocast."""
    x, y, weight = batch
    if key is not None:
        x = x * jax.random.bernoulli(key, 0.5, x.shape) * 2
    *kernels, out = params
    for kernel, (name, columns) in zip(kernels, problem.BRANCHES.items(), strict=True):
        # Each column is used twice, since autocast leaves a product over one column in float32.
        inputs = jnp.tile(x[:, columns], (1, 2))
        halves = jnp.tile(kernel / 2, (2, 1))
        with jax.named_scope(name):
            if name == "first":  # The contract wants a branch that cannot be rescaled.
                product = jax.lax.ragged_dot(inputs, halves[None], jnp.array([len(inputs)]))
            else:
                product = inputs @ halves
        out = out + product
    return jnp.mean(weight * (out - y)[:, 0] ** 2)


def loss_fn(params, batch, state=None, key=None, dtype="float16", clamps=False):
    x, y, weight = batch
    x = x.astype(dtype)
    if state is not None:
        state = 0.9 * state + 0.1 * x.astype("float32").mean(0)
    if key is not None:
        x = x * jax.random.bernoulli(key, 0.5, x.shape) * 2
    out = x @ params[0].astype(dtype) + params[1].astype(dtype)
    if clamps:
        limit = jnp.finfo(dtype).max
        out = jnp.clip(out, -limit, limit)
    loss = jnp.mean(weight * (out.astype("float32") - y)[:, 0] ** 2)
    return loss if state is None else (loss, state)


class Optax(Run):
    raises = False

    def transformation(self):
        inner = optax.sgd(self.lr)
        if self.optimizer == "adamw":
            inner = optax.adamw(
                optax.constant_schedule(self.lr), eps=1e-12, weight_decay=self.decay
            )
        return optax.chain(optax.clip_by_global_norm(self.clip), inner) if self.clip else inner

    def loss_fn(self, params, batch, **extra):
        loss = loss_fn(params, batch, dtype=self.dtype, clamps=self.clamps, **extra)
        return loss / batch[2].mean() if self.over_tokens else loss

    def build(self):
        self.tx = halfstep.jax.loss_scaled(self.transformation(), self.rule)
        self.params = initial_params(self.weight_dtype)
        self.opt_state = self.tx.init(self.params)

        def step(params, opt_state, batch):
            loss, grads = halfstep.jax.value_and_grad(self.loss_fn)(opt_state, params, batch)
            return loss, *self.apply(grads, opt_state, params, loss)

        self.jitted = jax.jit(step)

    def apply(self, grads, opt_state, params, loss):
        updates, opt_state = self.tx.update(grads, opt_state, params, loss=loss)
        return optax.apply_updates(params, updates), opt_state

    def step(self, batch):
        loss, self.params, self.opt_state = self.jitted(self.params, self.opt_state, batch)
        return float(loss)

    def weights(self):
        return copies(self.params)

    def everything(self):
        return copies((self.params, self.opt_state.inner_state))

    def status(self):
        return halfstep.jax.status(self.opt_state)

    def save(self, folder):
        save_tree(folder, {"all": (self.params, self.opt_state)})

    def load(self, folder):
        like = {"all": (self.params, self.opt_state)}
        self.params, self.opt_state = load_tree(folder, like)["all"]


class OptaxStep(Optax):
    def apply(self, grads, opt_state, params, loss):
        return self.tx.step(grads, opt_state, params, loss=loss)


class Trainer(Optax):
    raises = True

    def build(self):
        if self.branches:
            model = {"loss_fn": loss_of_branches, "params": initial_branches(), "dtype": self.dtype}
        else:
            model = {"loss_fn": self.loss_fn, "params": initial_params(self.weight_dtype)}
        self.trainer = halfstep.jax.Trainer(
            **model,
            optimizer=self.transformation(),
            state=jnp.zeros(4) if self.batchnorm else None,
            key=jax.random.key(1) if self.dropout else None,
            rule=self.rule,
            **self.options,
        )

    def step(self, batch):
        return float(self.trainer.step(batch)["loss"])

    def weights(self):
        return problem.joined(copies(self.trainer.params))

    def everything(self):
        trainer = self.trainer
        return copies((trainer.params, trainer.state, trainer.opt_state.inner_state))

    def status(self):
        return self.trainer.status()

    def save(self, folder):
        save_tree(folder, self.trainer.state_dict())

    def load(self, folder):
        self.trainer.load_state_dict(load_tree(folder, self.trainer.state_dict()))
