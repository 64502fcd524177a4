"""A model with its own `train_step`, on any backend."""

import keras
from keras import ops

BACKEND = keras.backend.backend()


class OwnStep(keras.Model):
    """Subclasses say what to `update`. This says how, as users do on each backend."""

    def train_step(self, *arguments):
        if BACKEND != "jax":
            return self.step(*arguments)
        state, x = arguments
        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        for group, given in zip(groups, state, strict=True):
            for variable, value in zip(group, given, strict=True):
                variable.assign(value)
        return self.step(x), tuple([v.value for v in group] for group in groups)

    def update(self, optimizer, variables, loss_fn):
        if BACKEND == "jax":
            return self.update_on_jax(optimizer, variables, loss_fn)
        if BACKEND == "torch":
            self.zero_grad()
            optimizer.scale_loss(loss := loss_fn()).backward()
            grads = [v.value.grad for v in variables]
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                scaled = optimizer.scale_loss(loss := loss_fn())
            grads = tape.gradient(scaled, variables)
        optimizer.apply(grads, variables)
        return ops.stop_gradient(loss)

    def update_on_jax(self, optimizer, variables, loss_fn):
        import jax

        known = [(v, v.value) for v in (*self.variables, *self.optimizer.variables)]

        def scaled(given):
            with keras.StatelessScope([*known, *zip(variables, given, strict=True)]):
                loss = loss_fn()
                return optimizer.scale_loss(loss), (
                    loss,
                    [v.value for v in self.non_trainable_weights],
                )

        grads, (loss, statistics) = jax.grad(scaled, has_aux=True)([v.value for v in variables])
        for variable, value in zip(self.non_trainable_weights, statistics, strict=True):
            variable.assign(value)
        optimizer.apply(grads, variables)
        return loss
