import pytest

from traceattn.causes.finding import predicted_gain
from traceattn.replay.prediction import Prediction


@pytest.mark.parametrize(("high", "said"), [(0.18, "-23% to 18%"), (-0.1, "-15%")])
def test_a_loss_that_may_be_a_gain_is_a_range(high, said):
    steps_ms = {"step_ms": 86.0, "step_low_ms": 51.0, "step_high_ms": 96.0}
    prediction = Prediction(scenario="bf16", **steps_ms, gain=-0.15, gain_low=-0.23, gain_high=high, note=None)
    assert predicted_gain(prediction) == said
