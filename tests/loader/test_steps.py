"""With `steps`, `consumed` and `map`, a loader still gives the batches of its plain epochs."""

import gc
import itertools
import json
import pickle
import threading

import numpy as np
import pytest

from gpuloader import Dataset, Loader
from tests.helpers import column_of, loader_threads, run_script, write

ROWS = 50


@pytest.fixture
def dataset(tmp_path):
    """Return 50 ids, which make an epoch of eight batches of up to 7 rows."""
    return Dataset(write(tmp_path / "a.parquet", {"id": range(ROWS)}, row_group_size=9))


def ids_by_batch(batches):
    return [batch["id"].tolist() for batch in batches]


def plain_batches(dataset, count, **settings):
    """Return the ids of the first `count` batches of a loader that runs one epoch after another."""
    loader = Loader(dataset, 7, **settings)
    endless_batches = itertools.chain.from_iterable(itertools.repeat(loader))
    return ids_by_batch(itertools.islice(endless_batches, count))


def resume(state, dataset, batch_size=7, **settings):
    """Return a new loader that has loaded the state, after a round trip through JSON."""
    loader = Loader(dataset, batch_size, **settings)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def states_after_each_step(loader):
    """Run one pass, and return the state after each of its batches."""
    return [loader.state_dict() for _batch in loader]


SETTINGS = [{}, {"shuffle": True}, {"shuffle": True, "rank": 1, "world_size": 2, "drop_last": True}]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("steps", [1, 3, 8, 19])
def test_passes_run_on_across_epochs(device, dataset, steps, settings):
    loader = Loader(dataset, 7, steps=steps, **settings)
    passes = [ids_by_batch(loader) for _ in range(5)]
    assert len(loader) == steps
    assert all(len(batches) == steps for batches in passes)
    assert list(itertools.chain(*passes)) == plain_batches(dataset, 5 * steps, **settings)
    for number in (3, 0, 4):
        loader.set_epoch(number)
        assert ids_by_batch(loader) == passes[number]


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_loader_with_steps_resumes_from_every_step(dataset, settings):
    steps = 5
    loader = Loader(dataset, 7, steps=steps, **settings)
    expected = plain_batches(dataset, 5 * steps, **settings)
    states = []
    for _pass in range(4):
        states += states_after_each_step(loader)

    for taken, state in enumerate(states, 1):
        resumed = resume(state, dataset, steps=steps, **settings)
        resumed.set_epoch(state["epoch"])
        rest_of_pass = ids_by_batch(resumed)
        next_pass = ids_by_batch(resumed)
        steps_left = (steps - taken) % steps
        assert len(rest_of_pass) == steps_left
        assert rest_of_pass + next_pass == expected[taken : taken + steps_left + steps]


def test_a_loader_with_steps_resumes_on_other_ranks(dataset):
    settings = {"steps": 3, "shuffle": True}
    loader = Loader(dataset, 7, **settings)
    seen = column_of(loader)
    for rank in range(2):
        resumed = resume(loader.state_dict(), dataset, 5, rank=rank, world_size=2, **settings)
        seen += column_of(resumed)
    assert sorted(seen) == list(range(ROWS))


def test_a_pass_goes_on_from_where_a_loop_was_left(dataset):
    expected = plain_batches(dataset, 7, shuffle=True)
    loader = Loader(dataset, 7, steps=5, shuffle=True)
    assert ids_by_batch(itertools.islice(loader, 2)) == expected[:2]
    copy = pickle.loads(pickle.dumps(loader))
    assert ids_by_batch(loader) == expected[2:]
    assert ids_by_batch(copy) == expected[2:]


def test_a_loader_with_steps_leaves_no_thread_whether_closed_or_dropped(dataset):
    for is_closed in (True, False):
        loader = Loader(dataset, 7, steps=3, threads=2)
        assert len(list(loader)) == 3
        if is_closed:
            loader.close()
        del loader
        gc.collect()
        for thread in loader_threads():
            thread.join(30)
        assert not loader_threads()


def test_a_dropped_loader_with_steps_frees_its_rows_at_once(tmp_path):
    script = """
        import gc, sys, pyarrow as pa
        from gpuloader import Loader

        gc.disable()
        for steps in (None, 1, 30):
            list(Loader(sys.argv[1], 1000, shuffle=True, steps=steps))
            print(pa.total_allocated_bytes())
    """
    path = write(tmp_path / "a.parquet", {"id": np.arange(200_000)}, row_group_size=20_000)
    result = run_script(script, path)
    assert result.stdout.split() == ["0"] * 3, result.stderr


def test_steps_are_refused_if_an_epoch_has_no_batch(dataset):
    with pytest.raises(ValueError, match=r"steps.*no batch"):
        Loader(dataset, 99, steps=3, drop_last=True)


@pytest.mark.parametrize("steps", [None, 11])
def test_consumed_gives_the_state_of_a_loop_that_takes_nothing_ahead(dataset, steps):
    plain = Loader(dataset, 7, shuffle=True, steps=steps)
    ahead = Loader(dataset, 7, shuffle=True, steps=steps)
    for _pass in range(2):
        expected = [plain.state_dict(), *states_after_each_step(plain)]
        for taken, _batch in enumerate(ahead, 1):
            assert ahead.state_dict(consumed=taken - 1) == expected[taken - 1]
            with pytest.raises(ValueError, match="has given only"):
                ahead.state_dict(consumed=taken + 1)
        for consumed, state in enumerate(expected):
            assert ahead.state_dict(consumed=consumed) == state


def test_consumed_counts_from_where_a_pass_was_resumed(dataset):
    loader = Loader(dataset, 7, shuffle=True)
    loader.skip(3)
    list(loader)
    resumed = resume(loader.state_dict(consumed=2), dataset, shuffle=True)
    assert ids_by_batch(resumed) == plain_batches(dataset, 8, shuffle=True)[3 + 2 :]


def test_consumed_gives_the_right_state_while_tf_data_prefetches():
    pytest.importorskip("tensorflow")
    from gpuloader.tensorflow import Loader

    def new_loader():
        return Loader({"id": range(24)}, 2, shuffle=True).map(lambda features, _: features["id"])

    loader = new_loader()
    whole_epoch = []
    states = []
    for step, ids in enumerate(loader.as_tf_dataset().prefetch(4), 1):
        whole_epoch.append(ids.numpy().tolist())
        states.append(loader.state_dict(consumed=step))

    for step, state in enumerate(states[:-1], 1):
        resumed = new_loader()
        resumed.load_state_dict(state)
        rest = [ids.numpy().tolist() for ids in resumed.as_tf_dataset().prefetch(4)]
        assert rest == whole_epoch[step:]


def test_a_background_map_runs_ahead_in_order_on_another_thread(device, dataset):
    has_run_ahead = threading.Event()
    calls = []

    def ids_and_thread(batch):
        ids = batch["id"].tolist()
        calls.append(ids)
        if len(calls) == 3:
            has_run_ahead.set()
        return ids, threading.get_ident()

    loader = Loader(dataset, 7, shuffle=True)
    results = iter(loader.map(ids_and_thread, background=True))
    first_result = next(results)
    assert has_run_ahead.wait(60)

    # The state counts only the one batch that the loop has received.
    expected = plain_batches(dataset, 8, shuffle=True)
    assert ids_by_batch(resume(loader.state_dict(), dataset, shuffle=True)) == expected[1:]

    all_results = [first_result, *results]
    assert [ids for ids, _ in all_results] == expected
    assert calls == expected
    assert threading.get_ident() not in {thread for _, thread in all_results}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("error", "raised"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_in_a_map_reaches_the_loop_at_its_batch(dataset, background, error, raised):
    first_id_of_fourth_batch = 21

    def fail_at_fourth_batch(batch):
        if batch["id"][0] == first_id_of_fourth_batch:
            raise error
        return batch

    loader = Loader(dataset, 7)
    seen = []
    with pytest.raises(raised):
        for batch in loader.map(fail_at_fourth_batch, background=background):
            seen.append(batch)
    assert len(seen) == 3
    assert resume(loader.state_dict(), dataset).peek()["id"][0] == first_id_of_fourth_batch


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("steps", [None, 6])
def test_a_random_map_draws_by_seed_epoch_rank_and_step(dataset, background, steps):
    def new_loader(seed=0, rank=0):
        loader = Loader(dataset, 7, seed=seed, steps=steps, rank=rank, world_size=2)
        return loader.map(lambda batch, rng: rng.random(), background=background)

    loader = new_loader()
    draws = []
    states = []
    for _pass in range(2):
        for draw in loader:
            draws.append(draw)
            states.append(loader.state_dict())
    all_draws = [*draws, *new_loader(seed=1), *new_loader(rank=1)]
    assert len(set(all_draws)) == len(all_draws)

    for taken, state in enumerate(states, 1):
        resumed = new_loader()
        resumed.load_state_dict(state)
        two_passes = [*resumed, *resumed]
        expected = draws[taken:]
        assert two_passes[: len(expected)] == expected


def test_a_random_transform_is_not_resumed_where_its_draws_would_differ():
    def add_noise(table, rng):
        return {**table, "noise": rng.random(table.num_rows)}

    def new_loader(buffer_bytes):
        return Loader({"id": np.arange(5000)}, 10, transforms=add_noise, buffer_bytes=buffer_bytes)

    loader = new_loader(1 << 20)
    batches = iter(loader)
    list(itertools.islice(batches, 150))
    # The transform draws for a whole block, and another buffer has other blocks.
    with pytest.raises(ValueError, match="buffer_bytes"):
        new_loader(4 << 20).load_state_dict(loader.state_dict())

    resumed = new_loader(1 << 20)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.peek()["noise"].tolist() == next(batches)["noise"].tolist()
