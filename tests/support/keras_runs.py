import keras
import numpy as np

import halfstep
from support import problem
from support.front_ends import Run


class Clamp(keras.Layer):
    def call(self, x):
        limit = float(np.finfo(self.compute_dtype).max)
        return keras.ops.clip(x, -limit, limit)


def make_model(
    dtype="float16", weight_dtype="float32", batchnorm=False, dropout=False, clamps=False
):
    policy = dtype if dtype == weight_dtype else f"mixed_{dtype}"
    layers = [keras.Input((4,))]
    if batchnorm:
        layers.append(keras.layers.BatchNormalization(center=False, scale=False, dtype=policy))
    if dropout:
        layers.append(keras.layers.Dropout(0.5, seed=1))
    model = keras.Sequential([*layers, keras.layers.Dense(1, dtype=policy)])
    model.layers[-1].set_weights([problem.KERNEL, problem.BIAS])
    if clamps:
        model.add(Clamp(dtype=policy))
    return model


def make_branches(dtype="float16", dropout=False):
    """The dense layer as a sum of three, each on its own columns."""
    inputs = keras.Input((4,))
    x = keras.layers.Dropout(0.5, seed=1)(inputs) if dropout else inputs
    policy = dtype if dtype == "float32" else f"mixed_{dtype}"
    outputs = []
    for name, columns in problem.BRANCHES.items():
        has_bias = name == "third"
        dense = keras.layers.Dense(1, use_bias=has_bias, dtype=policy, name=name)
        outputs.append(dense(x[:, columns]))
        dense.kernel.assign(problem.KERNEL[columns])
        if has_bias:
            dense.bias.assign(problem.BIAS)
    return keras.Model(inputs, keras.layers.Add(dtype="float32")(outputs))


def values(variables):
    return [np.array(keras.ops.convert_to_numpy(v)) for v in variables]


def scaled_gradients(model, optimizer, loss_of_model):
    """The eager gradients of the scaled loss, on any backend. `optimizer` may be `None`."""
    variables = model.trainable_variables

    def scaled():
        loss = loss_of_model()
        return optimizer.scale_loss(loss) if optimizer else loss

    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = scaled()
        return tape.gradient(loss, variables)
    if keras.backend.backend() == "torch":
        model.zero_grad()
        scaled().backward()
        return [v.value.grad for v in variables]
    import jax

    def pure(values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return scaled()

    return jax.grad(pure)([v.value for v in variables])


class Prepared(Run):
    def compiled(self):
        if self.branches:
            model = make_branches(self.dtype, self.dropout)
        else:
            model = make_model(
                self.dtype, self.weight_dtype, self.batchnorm, self.dropout, self.clamps
            )
        cls = {"sgd": keras.optimizers.SGD, "adamw": keras.optimizers.AdamW}[self.optimizer]
        settings = {"epsilon": 1e-12, "use_ema": True} if self.optimizer == "adamw" else {}
        self.inner = cls(self.lr, global_clipnorm=self.clip, weight_decay=self.decay, **settings)
        reduction = "mean_with_sample_weight" if self.over_tokens else "sum_over_batch_size"
        model.compile(self.inner, keras.losses.MeanSquaredError(reduction))
        self.inner.build(model.trainable_variables)
        return model

    def build(self):
        self.model = halfstep.keras.prepare(self.compiled(), rule=self.rule, **self.options)

    def step(self, batch):
        self.model.reset_metrics()  # As `train_on_batch` does itself from Keras 3.16 on.
        return float(self.model.train_on_batch(*batch))

    def weights(self):
        return problem.joined(values(self.model.trainable_variables))

    def everything(self):
        return values([*self.model.weights, *self.inner.variables])

    def status(self):
        return self.model.optimizer.status()

    def save(self, folder):
        self.model.save_weights(folder / "model.weights.h5")

    def load(self, folder):
        self.model.load_weights(folder / "model.weights.h5")


class CustomLoop(Prepared):
    knows_loss = raises = False

    def build(self):
        self.model = self.compiled()
        self.model.optimizer = halfstep.keras.LossScaleOptimizer(self.inner, rule=self.rule)
        self.model.optimizer.build(self.model.trainable_variables)

    def step(self, batch):
        model, (x, y, weight) = self.model, batch

        def loss():
            return keras.losses.MeanSquaredError()(y, model(x), weight)

        true_loss = keras.ops.convert_to_numpy(loss())
        model.optimizer.apply(scaled_gradients(model, model.optimizer, loss))
        return float(true_loss)


class FromKeras(Prepared):
    def build(self):
        self.model = self.compiled()
        self.model.optimizer = halfstep.keras.LossScaleOptimizer(self.inner, rule=self.rule)
        self.trainer = halfstep.jax.Trainer.from_keras(self.model, **self.options)

    def step(self, batch):
        return float(self.trainer.step(batch)["loss"])

    def weights(self):
        return problem.joined(values(self.trainer.params))

    def everything(self):
        self.trainer.sync()
        return super().everything()

    def status(self):
        return self.trainer.status()

    def save(self, folder):
        from support.jax_runs import save_tree

        save_tree(folder, self.trainer.state_dict())

    def load(self, folder):
        from support.jax_runs import load_tree

        self.trainer.load_state_dict(load_tree(folder, self.trainer.state_dict()))
