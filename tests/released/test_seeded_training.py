"""A seed gives the weights that it gave in 866560f, and adaptive clipping's count is noised."""

import json
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from released_training import seeded_weights
from scipy import stats

from fl_naf.accounting import PrivacyPlan
from fl_naf.simulation import LocalGrid
from fl_naf.strategies import DPFedAvg

RELEASED = json.loads((Path(__file__).parent / "format-1" / "seeded-weights.json").read_text())


@pytest.mark.parametrize("case", RELEASED)
def test_a_seed_gives_the_released_weights(case):
    found = seeded_weights(*case.split(" on "))
    assert found == {
        model: pytest.approx(weights, abs=1e-6) for model, weights in RELEASED[case].items()
    }


@pytest.mark.parametrize(("count_noise", "deviation"), [(None, 1.5), (4.0, 4.0)])
def test_the_count_of_unclipped_units_is_noised(count_noise, deviation):
    """Both units join every round and neither is clipped, so the centred count is always 1."""
    app = ClientApp()

    @app.train()
    def unchanged(message, context):
        return Message(RecordDict({"arrays": message.content["arrays"]}), reply_to=message)

    rounds, rate, quantile = 800, 0.001, 0.5
    plan = PrivacyPlan(
        population=2,
        cohort=2,
        rounds=rounds,
        delta=1e-6,
        clip_norm=1.0,
        noise_multiplier=1.5,
        count_noise=count_noise,
        clip_quantile=quantile,
        clip_learning_rate=rate,
    )
    with LocalGrid(app, 2, workers=0) as grid:
        result = DPFedAvg(plan, seed=1).start(grid, ArrayRecord({"w": Array(np.zeros(1))}))
    norms = [result.train_metrics_clientapp[r]["clip-norm"] for r in range(1, rounds + 1)]
    # Andrew et al. (2021): the norm is multiplied by exp(-rate (unclipped share - quantile)).
    share = quantile - np.diff(np.log(norms)) / rate
    noise = (2 * (share - 0.5) - 1) / deviation
    assert noise.std() == pytest.approx(1, abs=0.09)
    assert stats.kstest(noise, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.13
