"""The loaders feed Keras 3 on each backend, `tf.data` and `tf.distribute`."""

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


def run_in_a_new_process(check, backend):
    """Run the function of `keras_checks.py` that has this name."""
    script = f"from tests.frameworks.keras_checks import {check}; {check}()"
    result = run_script(script, KERAS_BACKEND=backend)
    assert result.returncode == 0, result.stderr


@pytest.mark.defaults
@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_keras_fits_evaluates_predicts_and_resumes(backend):
    import keras

    pytest.importorskip(backend)
    if backend == keras.config.backend():
        from tests.frameworks.keras_checks import check_fit_evaluate_predict_and_resume

        check_fit_evaluate_predict_and_resume()
    else:
        run_in_a_new_process("check_fit_evaluate_predict_and_resume", backend)


def test_two_replicas_get_every_row_once():
    run_in_a_new_process("check_two_replicas", "tensorflow")


def test_keras_gets_the_loader_s_own_tensors(device):
    """It must not get copies that `tf.data` has made on the host."""
    import keras

    sent = []
    received = []

    def note_the_ids(features, targets):
        sent.append(features["id"])
        return features, targets

    class Model(keras.Model):
        def test_step(self, batch):
            received.append(batch[0]["id"])
            return {}

    model = Model()
    model.compile(run_eagerly=True)
    model.evaluate(Loader({"id": range(9)}, 2).map(note_the_ids), verbose=0)
    assert len(received) == 5
    assert all(ours is theirs for ours, theirs in zip(sent, received, strict=True))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("lists", ["flat", "padded", "ragged", 2])
def test_as_tf_dataset_has_an_exact_spec_and_never_retraces(lists, drop_last):
    def make_loader():
        data = Dataset(COLUMNS, targets="pair")
        return Loader(data, 4, shuffle=True, lists=lists, drop_last=drop_last)

    dataset = make_loader().as_tf_dataset()
    loader = make_loader()
    rows = 4 if drop_last else None
    offsets = 5 if drop_last else None
    features, target = dataset.element_spec
    assert target == tf.TensorSpec([rows, 2])
    assert features["word"] == tf.TensorSpec([rows], tf.string)
    name, shape = {
        "flat": ("deep__offsets", [offsets]),
        "padded": ("deep", [rows, None, None]),
        "ragged": ("deep", [rows, None, None]),
        2: ("deep", [rows, 2, 2]),
    }[lists]
    assert features[name].shape.as_list() == shape
    assert dataset.cardinality() == len(loader)

    step = tf.function(lambda features, _: features, input_signature=dataset.element_spec)
    next(iter(dataset))  # a look at the first batch must not use up an epoch
    for _epoch in range(2):
        for batch, (expected, _) in zip(dataset, loader, strict=True):
            assert repr(step(*batch)[name]) == repr(expected[name])
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (
            lambda features, _: (features["pair"], features["id"] * 2),
            (tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)),
        ),
        (lambda features, _: tf.constant(features["pair"].numpy()), tf.TensorSpec([None, None])),
    ],
)
def test_as_tf_dataset_infers_the_spec_of_a_map(function, spec):
    dataset = Loader(COLUMNS, 4).map(function).as_tf_dataset()
    assert dataset.element_spec == spec
    assert len(list(dataset)) == 3


def test_as_tf_dataset_needs_no_targets_and_begins_where_the_loader_is():
    loader = Loader({"id": range(10)}, 3)
    loader.skip(3)
    dataset = loader.as_tf_dataset()
    batches = [(features["id"].numpy().tolist(), targets) for features, targets in dataset]
    assert batches == [([9], None)]
    assert len(list(dataset)) == 4


def test_a_strategy_s_input_context_gives_the_ranks():
    context = tf.distribute.InputContext(
        num_input_pipelines=2, input_pipeline_id=1, num_replicas_in_sync=2
    )
    dataset = Loader({"id": range(8)}, 4).as_tf_dataset(context)
    assert [features["id"].numpy().tolist() for features, _ in dataset] == [[4, 5, 6, 7]]


def test_a_strategy_s_cluster_gives_the_ranks():
    cluster = tf.train.ClusterSpec({"worker": ["127.0.0.1:1", "127.0.0.1:2"]})
    strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster, task_type="worker", task_id=1
    )
    strategy.extended._cluster_resolver = resolver
    with strategy.scope():
        assert gpuloader.Loader({"id": range(8)}, 4).peek()["id"].tolist() == [4, 5, 6, 7]


def test_keras_cannot_split_a_worker_s_share_again():
    dataset = Loader({"id": range(8)}, 2, rank=0, world_size=2).get_tf_dataset()
    with pytest.raises(ValueError, match="distribute_datasets_from_function"):
        tf.distribute.OneDeviceStrategy("CPU:0").experimental_distribute_dataset(dataset)
