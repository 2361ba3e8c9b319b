"""The checks that `test_keras.py` runs in other processes.

A process cannot change Keras's backend after importing it, nor TensorFlow's devices after starting
it. The model here learns nothing: at each step its one weight grows by the batch's sum of
`id * sample weight`, and so shows which rows it was given.
"""

import keras
import numpy as np

import gpuloader
import gpuloader.keras

IDS = np.arange(1, 29, dtype="f4")
SAMPLE_WEIGHTS = IDS % 3 + 1
DATASET = gpuloader.Dataset(
    {"id": IDS, "weight": SAMPLE_WEIGHTS, "y": np.zeros_like(IDS)}, targets="y"
)
BATCH_SIZE = 6
STEPS_PER_EPOCH = 5
EPOCHS = 3


class SummingModel(keras.Model):
    """A model that multiplies each id by its one weight."""

    def __init__(self):
        super().__init__()
        self.total = self.add_weight(shape=(), initializer="zeros")

    def call(self, features):
        return features["id"][:, None] * self.total


class NegatedOutput(keras.losses.Loss):
    """A loss whose gradient is minus the id, so that a step of descent adds the id."""

    def call(self, targets, output):
        return -output[:, 0]


class Recorder(keras.callbacks.Callback):
    """A callback that notes the model's weight and the loader's state after each step."""

    def __init__(self, loader):
        self.loader = loader
        self.totals = []
        self.states = []

    def on_train_batch_end(self, batch, logs):
        self.totals.append(round(float(self.model.get_weights()[0])))
        self.states.append(self.loader.state_dict())


def make_model(**options):
    model = SummingModel()
    model.compile(keras.optimizers.SGD(1.0), NegatedOutput(reduction="sum"), **options)
    return model


def make_weighted_loader(loader_class=gpuloader.keras.Loader):
    loader = loader_class(DATASET, BATCH_SIZE, shuffle=True)
    return loader.map(lambda features, targets: (features, targets, features["weight"]))


def expected_increments():
    """Return what each step of all epochs adds to the model's weight, from the plain loader."""
    loader = gpuloader.Loader(DATASET, BATCH_SIZE, shuffle=True)
    return [int(batch["id"] @ batch["weight"]) for _ in range(EPOCHS) for batch in loader]


def check_fit_evaluate_predict_and_resume():
    increments = expected_increments()
    loader = make_weighted_loader()
    whole = Recorder(loader)
    history = make_model().fit(
        loader, epochs=EPOCHS, callbacks=[whole], validation_data=make_weighted_loader()
    )
    assert whole.totals == np.cumsum(increments).tolist(), whole.totals
    assert len(history.history["val_loss"]) == EPOCHS

    for done in (2, 4, 5):
        loader = make_weighted_loader()
        loader.load_state_dict(whole.states[done - 1])
        rest = Recorder(loader)
        epoch = done // STEPS_PER_EPOCH
        make_model().fit(loader, initial_epoch=epoch, epochs=EPOCHS, callbacks=[rest], verbose=0)
        assert rest.totals == np.cumsum(increments[done:]).tolist(), (done, rest.totals)

    model = make_model(steps_per_execution=2, weighted_metrics=["mae"])
    model.fit(make_weighted_loader(), epochs=2, verbose=0)
    assert model.get_weights()[0] == sum(increments[: 2 * STEPS_PER_EPOCH])

    model.set_weights([np.float32(1)])  # now it predicts the id
    error = model.evaluate(make_weighted_loader(), verbose=0, return_dict=True)["mae"]
    assert np.isclose(error, np.average(IDS, weights=SAMPLE_WEIGHTS)), error
    predictions = model.predict(gpuloader.keras.Loader(DATASET, 5), verbose=0)
    assert predictions.ravel().tolist() == IDS.tolist()


def check_two_replicas():
    import tensorflow as tf

    from gpuloader.tensorflow import Loader

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    loader = Loader(DATASET, 4, shuffle=True)
    batches = strategy.distribute_datasets_from_function(loader.as_tf_dataset)

    def load_an_epoch():
        steps = [strategy.run(lambda features, _: features["id"] + 0, batch) for batch in batches]
        assert len(steps) == 4
        return np.concatenate([ids for step in steps for ids in step.values]).tolist()

    first_epoch = load_an_epoch()
    second_epoch = load_an_epoch()
    assert sorted(first_epoch) == sorted(second_epoch) == IDS.tolist()
    assert first_epoch != second_epoch

    with strategy.scope():
        model = make_model()
    loader = make_weighted_loader(Loader)
    recorder = Recorder(loader)
    model.fit(loader, epochs=EPOCHS, callbacks=[recorder], verbose=0)
    assert recorder.totals == np.cumsum(expected_increments()).tolist(), recorder.totals
