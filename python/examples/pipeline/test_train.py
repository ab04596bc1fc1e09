import pytest
import torch
from train import LAYERS, LEARNING_RATE, main, make_batch, make_layer

import trainyard_torch as trainyard


def train_in_one_piece():
    model = torch.nn.Sequential(*map(make_layer, range(LAYERS)))
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    history = []
    for inputs, targets in map(make_batch, range(3)):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


@pytest.mark.parametrize("stages", [2, 4])
def test_the_stages_learn_what_the_whole_model_does(stages):
    [expected] = trainyard.Cluster(1).run(train_in_one_piece).outputs
    assert trainyard.Cluster(stages).run(main, []).outputs[-1] == pytest.approx(expected, rel=1e-5)


def test_no_late_stage_changes_the_losses():
    expected = trainyard.Cluster(4).run(main, []).outputs

    def has_the_same_losses(run):
        assert run.outputs == expected

    trainyard.Cluster(4).explore(4, lambda: main([]), check=has_the_same_losses)
