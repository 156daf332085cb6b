"""A preconditioner changes where clipping and noise happen, and never how much of them."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from stock_clients import adding, grid_of, plan, record, values
from torch import nn

from fl_naf import InputError
from fl_naf.clients import make_client_app
from fl_naf.models import Preset, WordLSTM
from fl_naf.strategies import DPFedAvg, Roster

R = np.array([[2.0, 1.0], [0.0, 3.0]])  # Not symmetric, so a wrong transpose shows.


def trained(app, nodes, initial, dp, **options):
    return values(DPFedAvg(dp, **options).start(grid_of(app, nodes), initial).arrays)


def test_a_round_matches_a_hand_computation():
    # Times R: (6, 8), which is clipped to (.6, .8), and (.2, .1). Their sum times Rᵀ: (2.5, 2.7).
    app = adding(lambda index: np.array([[3, 5 / 3], [0.1, 0]][index]))
    model = trained(app, 2, record(w=[10.0, 20.0]), plan(2), preconditioner={"w": R})
    assert model["w"] == pytest.approx([10 + 2.5 / 2, 20 + 2.7 / 2], abs=1e-5)


def test_a_round_with_row_scales_matches_a_hand_computation():
    # uR is (2, 1) over (0, 3), and LuR (0, 0) over (0, 6), clipped to (0, 1). Then L and Rᵀ.
    app, matrices = adding(lambda _: np.eye(2)), {"w": R, "w:rows": [0, 2]}
    model = trained(app, 1, record(w=np.zeros((2, 2))), plan(1), preconditioner=matrices)
    assert model["w"] == pytest.approx(np.array([[0, 0], [2, 6]]), abs=1e-5)


def test_in_the_clipped_coordinates_the_noise_is_white_and_of_the_stated_deviation():
    dp, initial = plan(4, noise=2.0, clip_norm=0.5), record(w=np.zeros((100_000, 2)))
    model = trained(adding(lambda _: 0.0), 4, initial, dp, preconditioner={"w": R}, seed=0)
    noise = model["w"] @ np.linalg.inv(R.T)
    assert np.cov(noise.T) == pytest.approx((2.0 * 0.5 / 4) ** 2 * np.eye(2), abs=1e-3)


def test_there_a_unit_moves_the_sum_by_at_most_the_clip_norm():
    updates = np.random.default_rng(0).normal(size=(5, 7, 2)) / 10  # Within the norm, until R.
    app, dp = adding(lambda index: updates[index]), plan(5, noise=1.0)
    with_it, without = (
        trained(app, nodes, record(w=np.zeros((7, 2))), dp, preconditioner={"w": 9 * R}, seed=0)
        for nodes in (5, 4)
    )
    move = 5 * (with_it["w"] - without["w"]) @ np.linalg.inv(9 * R.T)
    assert 1 - 1e-5 < np.linalg.norm(move) <= 1


def lstm():
    return WordLSTM(Preset(words=8, embedding=3, hidden=5))


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 3), nn.Linear(3, 12))
    model[1].weight = model[0].weight
    return model


def rows_of(unit):
    return np.random.default_rng(int(unit)).integers(1, 12, ([1, 1, 1, 20, 0][int(unit)], 6))


@pytest.mark.parametrize(
    ("model_fn", "per_example", "config"),
    [
        (lstm, False, {}),
        (lstm, False, {"batch-size": 256, "dropout": 0.2, "token-power": 0.5}),
        (tied, False, {}),
        (tied, True, {}),
    ],
)
def test_a_host_gives_what_the_server_gives_for_one_unit_nodes(model_fn, per_example, config):
    state, generator = model_fn().state_dict(), np.random.default_rng(0)
    matrices = {key: generator.normal(size=array.shape[-1:] * 2) for key, array in state.items()}
    del matrices[list(state)[-2]]
    matrices |= {f"{key}:rows": generator.uniform(size=len(array)) for key, array in state.items()}
    app, dp = make_client_app(model_fn, rows_of, per_example=per_example), plan(5, clip_norm=0.6)

    def run(**options):
        return trained(app, 5, ArrayRecord(state), dp, seed=0, train_config=config, **options)

    on_server, plain = run(preconditioner=matrices), run()
    on_hosts = run(preconditioner=matrices, roster=Roster.pooled(list("01234")))
    for key in state:
        assert on_hosts[key] == pytest.approx(on_server[key], abs=1e-5)
        assert on_hosts[key] != pytest.approx(plain[key], abs=1e-4)


def test_a_run_resumes_only_with_the_same_matrices(tmp_path):
    app, initial, dp = adding(lambda _: 0.25), record(w=[0.0, 0.0]), plan(2, rounds=2, noise=1.0)
    options = {"preconditioner": {"w": R}, "seed": 1}
    DPFedAvg(dp, folder=tmp_path, **options).start(grid_of(app, 2), initial, 1)
    for other in ({"w": 2 * R}, None):
        with pytest.raises(InputError, match="precondition"):
            trained(app, 2, initial, dp, folder=tmp_path, seed=1, preconditioner=other)
    resumed = trained(app, 2, initial, dp, folder=tmp_path, **options)
    assert np.array_equal(resumed["w"], trained(app, 2, initial, dp, **options)["w"])


@pytest.mark.parametrize(
    ("matrices", "named"),
    [
        (R, "must map"),
        ({"v": R}, "'v', which is not a trained array"),
        ({"count": [[1.0]]}, "not a trained array"),
        ({"w": np.eye(3)}, "square matrix"),
        ({"w": [1.0, 2.0]}, "square matrix"),
        ({"scalar": 2.0}, "square matrix"),
        ({"w:rows": R}, "vector as long as the first axis"),
        ({"scalar:rows": 2.0}, "vector as long as the first axis"),
        ({"w": R * 1j}, "real"),
        ({"w": R * np.nan}, "NaN"),
    ],
)
def test_matrices_that_do_not_fit_are_refused(matrices, named):
    initial = record(w=[0.0, 0.0], count=[1], scalar=0.0)
    with pytest.raises(InputError, match=named):
        trained(adding(lambda _: 0.0), 1, initial, plan(1), preconditioner=matrices)
