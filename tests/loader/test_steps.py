"""`steps`, `consumed` and `map`, against the plain epochs of the same loader."""

import gc
import itertools
import json
import pickle
import threading

import numpy as np
import pytest

from gpuloader import Dataset, Loader
from tests.helpers import loader_threads, run_script, write

ROWS = 50


@pytest.fixture
def data(tmp_path):
    return Dataset(write(tmp_path / "a.parquet", {"id": range(ROWS)}, row_group_size=9))


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def endless(data, count, **settings):
    loader = Loader(data, 7, **settings)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    return ids_of(itertools.islice(epochs, count))


def resumed(state, data, batch_size=7, **settings):
    loader = Loader(data, batch_size, **settings)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


SETTINGS = [{}, {"shuffle": True}, {"shuffle": True, "rank": 1, "world_size": 2, "drop_last": True}]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("steps", [1, 3, 8, 19])
def test_passes_run_on_across_epochs(device, data, steps, settings):
    loader = Loader(data, 7, steps=steps, **settings)
    passes = [ids_of(loader) for _ in range(5)]
    assert {len(loader), *map(len, passes)} == {steps}
    assert list(itertools.chain(*passes)) == endless(data, 5 * steps, **settings)
    for number in (3, 0, 4):
        loader.set_epoch(number)
        assert ids_of(loader) == passes[number]


@pytest.mark.parametrize("settings", SETTINGS)
def test_steps_resume_from_every_step(data, settings):
    loader, whole = Loader(data, 7, steps=5, **settings), endless(data, 25, **settings)
    states = [loader.state_dict() for _ in range(4) for _ in loader]
    for done, state in enumerate(states, 1):
        again = resumed(state, data, steps=5, **settings)
        again.set_epoch(state["epoch"])
        rest = ids_of(again)
        assert len(rest) == -done % 5
        assert rest + ids_of(again) == whole[done : done + len(rest) + 5]


def test_steps_resume_on_other_ranks(data):
    loader = Loader(data, 7, steps=3, shuffle=True)
    seen = list(itertools.chain(*ids_of(loader)))
    for rank in range(2):
        again = resumed(
            loader.state_dict(), data, 5, steps=3, shuffle=True, rank=rank, world_size=2
        )
        seen += itertools.chain(*ids_of(again))
    assert sorted(seen) == list(range(ROWS))


def test_a_pass_goes_on_from_where_a_loop_was_left(data):
    loader = Loader(data, 7, steps=5, shuffle=True)
    first = ids_of(itertools.islice(loader, 2))
    copied = pickle.loads(pickle.dumps(loader))
    assert first + ids_of(loader) == first + ids_of(copied) == endless(data, 7, shuffle=True)


def test_a_loader_with_steps_leaves_no_thread(data):
    for end in (Loader.close, lambda loader: None):
        loader = Loader(data, 7, steps=3, threads=2)
        assert len(list(loader)) == 3
        end(loader)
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


def test_steps_need_a_batch(data):
    with pytest.raises(ValueError, match=r"steps.*no batch"):
        Loader(data, 99, steps=3, drop_last=True)


@pytest.mark.parametrize("steps", [None, 11])
def test_consumed_is_the_state_of_a_loop_that_takes_nothing_ahead(data, steps):
    plain, ahead = (Loader(data, 7, shuffle=True, steps=steps) for _ in range(2))
    for _ in range(2):
        expected = [plain.state_dict(), *(plain.state_dict() for _ in plain)]
        for taken, _ in enumerate(ahead, 1):
            assert ahead.state_dict(consumed=taken - 1) == expected[taken - 1]
            with pytest.raises(ValueError, match="has given only"):
                ahead.state_dict(consumed=taken + 1)
        assert [ahead.state_dict(consumed=n) for n in range(len(expected))] == expected


def test_consumed_counts_from_a_resume(data):
    loader = Loader(data, 7, shuffle=True)
    loader.skip(3)
    list(loader)
    again = resumed(loader.state_dict(consumed=2), data, shuffle=True)
    assert ids_of(again) == endless(data, 8, shuffle=True)[5:]


def test_consumed_behind_tf_data():
    pytest.importorskip("tensorflow")
    from gpuloader.tensorflow import Loader

    def made():
        return Loader({"id": range(24)}, 2, shuffle=True).map(lambda x, _: x["id"])

    loader, whole, states = made(), [], []
    for step, ids in enumerate(loader.as_tf_dataset().prefetch(4), 1):
        whole.append(ids.numpy().tolist())
        states.append(loader.state_dict(consumed=step))
    for step, state in enumerate(states[:-1], 1):
        again = made()
        again.load_state_dict(state)
        assert [ids.numpy().tolist() for ids in again.as_tf_dataset().prefetch(4)] == whole[step:]


def test_a_background_map_runs_ahead_in_order_and_off_this_thread(device, data):
    has_run_ahead, calls = threading.Event(), []

    def noted(batch):
        calls.append(batch["id"].tolist())
        if len(calls) == 3:
            has_run_ahead.set()
        return calls[-1], threading.get_ident()

    loader = Loader(data, 7, shuffle=True)
    batches = iter(loader.map(noted, background=True))
    first = next(batches)
    assert has_run_ahead.wait(60)
    whole = endless(data, 8, shuffle=True)
    assert ids_of(resumed(loader.state_dict(), data, shuffle=True)) == whole[1:]
    ids, threads = zip(first, *batches, strict=True)
    assert list(ids) == calls == whole
    assert threading.get_ident() not in threads


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("error", "raised"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_in_a_map_reaches_the_loop_at_its_batch(data, background, error, raised):
    def failing(batch):
        if batch["id"][0] == 21:
            raise error
        return batch

    loader, seen = Loader(data, 7), []
    with pytest.raises(raised):
        seen.extend(loader.map(failing, background=background))
    assert len(seen) == 3
    assert resumed(loader.state_dict(), data).peek()["id"][0] == 21


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("steps", [None, 6])
def test_a_map_draws_by_seed_epoch_rank_and_step(data, background, steps):
    def made(seed=0, rank=0):
        loader = Loader(data, 7, seed=seed, steps=steps, rank=rank, world_size=2)
        return loader.map(lambda batch, rng: rng.random(), background=background)

    loader = made()
    draws, states = zip(*((x, loader.state_dict()) for _ in range(2) for x in loader), strict=True)
    others = [*made(seed=1), *made(rank=1)]
    assert len({*draws, *others}) == len(draws) + len(others)
    for done, state in enumerate(states, 1):
        again = made()
        again.load_state_dict(state)
        assert (*again, *again)[: len(draws) - done] == draws[done:]


def test_a_random_transform_is_not_resumed_where_it_would_draw_anew():
    def made(buffer_bytes):
        def noisy(table, rng):
            return {**table, "noise": rng.random(table.num_rows)}

        return Loader({"id": np.arange(5000)}, 10, transforms=noisy, buffer_bytes=buffer_bytes)

    loader, same = made(1 << 20), made(1 << 20)
    batches = iter(loader)
    list(itertools.islice(batches, 150))
    with pytest.raises(ValueError, match="buffer_bytes"):
        made(1 << 22).load_state_dict(loader.state_dict())
    same.load_state_dict(loader.state_dict())
    assert same.peek()["noise"].tolist() == next(batches)["noise"].tolist()
