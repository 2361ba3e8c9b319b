"""Keras 3 on each backend, `tf.data` and `tf.distribute`."""

import numpy as np
import pytest

import gpuloader
from gpuloader import Dataset
from tests.helpers import run_script

tf = pytest.importorskip("tensorflow")
from gpuloader.tensorflow import Loader  # noqa: E402

COLUMNS = {
    "id": np.arange(10),
    "items": [[i] * (i % 3) for i in range(10)],
    "deep": [[[i], []] for i in range(10)],
    "pair": np.zeros((10, 2), "f4"),
    "word": ["a"] * 10,
}

# The model learns nothing: its weight adds up `id * sample weight` at each step.
KERAS = """
    import json, keras, numpy as np, gpuloader
    from {module} import Loader

    ids = np.arange(1, 29, dtype="f4")
    data = gpuloader.Dataset({{"id": ids, "w": ids % 3 + 1, "y": ids * 0}}, targets="y")

    class Summing(keras.Model):
        def __init__(self):
            super().__init__()
            self.total = self.add_weight(shape=(), initializer="zeros")

        def call(self, x):
            return x["id"][:, None] * self.total

    class Watching(keras.callbacks.Callback):
        def __init__(self, loader):
            self.loader, self.totals, self.states = loader, [], []

        def on_train_batch_end(self, batch, logs):
            self.totals.append(round(float(self.model.get_weights()[0])))
            self.states.append(self.loader.state_dict())

    def compiled(**options):
        model = Summing()
        model.compile(keras.optimizers.SGD(1.0), Minus(reduction="sum"), **options)
        return model

    class Minus(keras.losses.Loss):
        def call(self, y, out):
            return -out[:, 0]

    def weighted():
        return Loader(data, 6, shuffle=True).map(lambda x, y: (x, y, x["w"]))

    plain = gpuloader.Loader(data, 6, shuffle=True)
    sums = [int(b["id"] @ b["w"]) for _ in range(3) for b in plain]
"""


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_fit_evaluate_predict_and_resume(backend):
    pytest.importorskip(backend)
    script = """
    model, watching = compiled(), Watching(loader := weighted())
    history = model.fit(loader, epochs=3, callbacks=[watching], validation_data=weighted())
    assert watching.totals == np.cumsum(sums).tolist(), watching.totals
    assert len(history.history["val_loss"]) == 3

    for done in (2, 4, 5):
        again = Watching(loader := weighted())
        loader.load_state_dict(watching.states[done - 1])
        compiled().fit(loader, initial_epoch=done // 5, epochs=3, callbacks=[again], verbose=0)
        assert again.totals == np.cumsum(sums[done:]).tolist(), (done, again.totals)

    model = compiled(steps_per_execution=2, weighted_metrics=["mae"])
    model.fit(weighted(), epochs=2, verbose=0)
    assert model.get_weights()[0] == sum(sums[:10])
    model.set_weights([np.float32(1)])
    error = model.evaluate(weighted(), verbose=0, return_dict=True)["mae"]
    assert np.isclose(error, np.average(ids, weights=ids % 3 + 1)), error
    assert model.predict(Loader(data, 5), verbose=0).ravel().tolist() == ids.tolist()
    """
    result = run_script(KERAS.format(module="gpuloader.keras") + script, KERAS_BACKEND=backend)
    assert result.returncode == 0, result.stderr


def test_two_replicas():
    prelude = """
    import tensorflow as tf
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    """
    script = """
    loader = Loader(data, 4, shuffle=True)
    batches = strategy.distribute_datasets_from_function(loader.as_tf_dataset)
    epochs = []
    for _ in range(2):
        steps = [strategy.run(lambda x, y: x["id"] + 0, batch).values for batch in batches]
        assert len(steps) == 4
        epochs.append(np.concatenate([part for step in steps for part in step]).tolist())
    assert sorted(epochs[0]) == sorted(epochs[1]) == ids.tolist() and epochs[0] != epochs[1]

    with strategy.scope():
        model = compiled()
    model.fit(loader := weighted(), epochs=3, callbacks=[watching := Watching(loader)], verbose=0)
    assert watching.totals == np.cumsum(sums).tolist(), watching.totals
    """
    result = run_script(prelude + KERAS.format(module="gpuloader.tensorflow") + script)
    assert result.returncode == 0, result.stderr


def test_keras_gets_the_loader_s_own_tensors(device):
    """Not copies that `tf.data` has made on the host."""
    import keras

    made, received = [], []

    class Model(keras.Model):
        def test_step(self, batch):
            received.append(batch[0]["id"])
            return {}

    model, loader = Model(), Loader({"id": range(9)}, 2)
    model.compile(run_eagerly=True)
    model.evaluate(loader.map(lambda x, y: (made.append(x["id"]), (x, y))[1]), verbose=0)
    assert len(received) == 5
    assert all(ours is theirs for ours, theirs in zip(made, received, strict=True))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("lists", ["flat", "padded", "ragged", 2])
def test_as_tf_dataset_has_an_exact_spec_and_never_retraces(lists, drop_last):
    def make():
        return Loader(
            Dataset(COLUMNS, targets="pair"), 4, shuffle=True, lists=lists, drop_last=drop_last
        )

    dataset, loader, rows = make().as_tf_dataset(), make(), 4 if drop_last else None
    features, target = dataset.element_spec
    assert (target, features["word"]) == (
        tf.TensorSpec([rows, 2]),
        tf.TensorSpec([rows], tf.string),
    )
    name, shape = {
        "flat": ("deep__offsets", [rows and 5]),
        "padded": ("deep", [rows, None, None]),
        "ragged": ("deep", [rows, None, None]),
        2: ("deep", [rows, 2, 2]),
    }[lists]
    assert features[name].shape.as_list() == shape
    assert dataset.cardinality() == len(loader)

    step = tf.function(lambda x, y: x, input_signature=dataset.element_spec)
    next(iter(dataset))  # a look costs nothing
    for _epoch in range(2):
        for batch, (expected, _) in zip(dataset, loader, strict=True):
            assert repr(step(*batch)[name]) == repr(expected[name])
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (
            lambda x, y: (x["pair"], x["id"] * 2),
            (tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)),
        ),
        (lambda x, y: tf.constant(x["pair"].numpy()), tf.TensorSpec([None, None])),
    ],
)
def test_as_tf_dataset_after_a_map(function, spec):
    dataset = Loader(COLUMNS, 4).map(function).as_tf_dataset()
    assert dataset.element_spec == spec
    assert len(list(dataset)) == 3


def test_as_tf_dataset_without_targets_and_resumed():
    loader = Loader({"id": range(10)}, 3)
    loader.skip(3)
    dataset = loader.as_tf_dataset()
    assert [(x["id"].numpy().tolist(), y) for x, y in dataset] == [([9], None)]
    assert len(list(dataset)) == 4


def test_a_strategy_s_input_context_gives_the_ranks():
    dataset = Loader({"id": range(8)}, 4).as_tf_dataset(tf.distribute.InputContext(2, 1, 2))
    assert [x["id"].numpy().tolist() for x, _ in dataset] == [[4, 5, 6, 7]]


def test_a_strategy_s_cluster_gives_the_ranks():
    cluster = tf.train.ClusterSpec({"worker": ["127.0.0.1:1", "127.0.0.1:2"]})
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, "", "worker", 1)
    strategy.extended._cluster_resolver = resolver
    with strategy.scope():
        assert gpuloader.Loader({"id": range(8)}, 4).peek()["id"].tolist() == [4, 5, 6, 7]


def test_keras_cannot_split_a_worker_s_share_again():
    dataset = Loader({"id": range(8)}, 2, rank=0, world_size=2).get_tf_dataset()
    with pytest.raises(ValueError, match="distribute_datasets_from_function"):
        tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset(dataset)
