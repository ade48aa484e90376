import numpy as np
import pytest

import sufficit as sf

torch = pytest.importorskip("torch")
nn = torch.nn


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 3), function

    def forward(self, x):
        return self.b(self.function(x, self.a(x.view(x.size(0), -1))))


def modify_in_place(x, h):
    view = h.view(-1)
    h += x
    h[:, :2].relu_()
    return view.unsqueeze(0) * 2 - x / 3


def generate_modules():
    torch.manual_seed(0)
    yield nn.Sequential(
        nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(True), nn.Dropout(), nn.Linear(5, 2)
    )
    yield nn.Sequential(
        nn.Flatten(), nn.Linear(4, 5), nn.LeakyReLU(0.2), nn.Linear(5, 3, False), nn.ReLU6()
    )
    yield nn.Sequential(nn.Linear(4, 5), nn.PReLU(), nn.Hardtanh(), nn.Linear(5, 1)).double()
    yield nn.Sequential(
        nn.Unflatten(1, (2, 5, 5)),
        nn.Conv2d(2, 4, 2, padding="same", groups=2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.Conv2d(4, 3, 2, 2, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    yield nn.Sequential(nn.Unflatten(1, (1, 5, 5)), nn.MaxPool2d(3, 2, 1), nn.PReLU())
    yield nn.Sequential(nn.Unflatten(1, (2, 5)), nn.MaxPool1d(2, ceil_mode=True), nn.PReLU())
    yield FunctionModule(modify_in_place)
    yield FunctionModule(
        lambda x, h: torch.cat([1 - h[:, :2].clamp(min=0.1), -x[:, 2:].abs()], dim=1)
    )
    yield FunctionModule(lambda x, h: torch.maximum(h, x) @ torch.eye(4).flip(0))


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("module", list(generate_modules()))
def test_layers_match_the_module(module):
    from sufficit.importers.torch.model import import_torch

    for layer in module.modules():
        if hasattr(layer, "running_mean"):
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.5, 2)
    model = import_torch(module)
    assert module.training
    rows = np.random.default_rng(0).uniform(-3, 3, (6, model.n_features))
    expected = module.eval()(torch.tensor(rows, dtype=next(module.parameters()).dtype)[:1])
    assert np.allclose(model.scores(rows[:1]), expected.detach().flatten().numpy(), atol=1e-5)
    assert np.allclose(model.network.compute_scores(rows)[0], model.scores(rows), atol=1e-5)


@pytest.mark.parametrize("tail", [nn.Softmax(1), nn.LogSoftmax(-1), nn.Sigmoid()])
def test_minimum_change_matches_the_module(tail):
    torch.manual_seed(1)
    module = nn.Sequential(
        nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3, False), tail
    )
    data = np.random.default_rng(0).uniform(-3, 3, (30, 9))
    change = sf.Explainer(module, data).minimum_change(data[0])
    rows = torch.tensor(np.array([data[0], change.instance]), dtype=torch.float32)
    before, after = (int(module(row.view(1, 1, 3, 3)).argmax()) for row in rows)
    assert (change.status, change.label, change.new_label) == ("optimal", before, after)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, h: h.sin(), "operator sin"),
        (lambda x, h: h + h.argmax(), "class label"),
        (lambda x, h: h if h[0, 0].item() > 0 else x, "_local_scalar_dense"),
        (lambda x, h: h + torch.tensor(h.tolist()), "PyTorch operations alone"),
    ],
)
def test_unsupported_operations_are_refused(function, message):
    with pytest.raises(sf.UnsupportedError, match=message):
        sf.Explainer(FunctionModule(function))


def test_a_sparse_explanation_leaves_a_training_module_as_it_is():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    first, second = (sf.sparse_explanation(module, [1, -1, 1], k=2) for _ in range(2))
    assert np.array_equal(first.weights, second.weights)
    assert module.training and not module[1].running_mean.any()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate = nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        h = nn.functional.interpolate(self.up(x).tanh(), size=(5, 9), mode="bilinear")
        h = nn.functional.adaptive_avg_pool2d(h * self.gate(h).sigmoid(), (2, 4))
        h = nn.functional.interpolate(nn.functional.silu(h), scale_factor=1.5)
        attention = (h @ h.transpose(-1, -2)).softmax(-1)
        return attention / (1 + h.pow(2).amax(-1, keepdim=True)), h.sum((2, 3))


def test_smooth_operators_and_several_outputs_match_the_module():
    from sufficit.importers.torch.model import import_torch

    torch.manual_seed(0)
    model = import_torch(Gated(), (2, 3, 4))
    rows = np.random.default_rng(0).uniform(-3, 3, (3, 24))
    np.testing.assert_allclose(
        model.output_graph.compute_scores(rows), model.scores(rows), atol=1e-5
    )


def make_image_classifier():
    torch.manual_seed(2)
    layers = nn.Conv2d(2, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 2, False)
    return nn.Sequential(*layers)


def test_image_tensors_need_no_unflatten():
    module = make_image_classifier()
    images = torch.rand(20, 2, 3, 5) * 8 - 4
    change = sf.Explainer(module, images).minimum_change(images[0])
    assert change.status == "optimal" and change.instance.shape == (2, 3, 5)
    assert module(change.instance[None]).argmax() != module(images[:1]).argmax()
    with pytest.raises(sf.InputError, match="does not determine the size"):
        sf.Explainer(module)


def test_verify_takes_the_image_shape_from_the_property(tmp_path):
    from helpers.onnx_graphs import make_vnnlib

    module = nn.Sequential(nn.Conv2d(1, 1, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4, 1))
    output = module(torch.ones(1, 1, 3, 3)).item()
    for shift, answer in ((-0.01, "sat"), (1, "unsat")):
        text = make_vnnlib([(0.99, 1)] * 9, f"(>= Y_0 {output + shift})")
        (path := tmp_path / "p.vnnlib").write_text(text)
        assert sf.verify(module, path).answer == answer


def test_single_output_is_a_regression_target():
    module = nn.Linear(2, 1)
    module.weight.data, module.bias.data = torch.tensor([[0.7, 0.1]]), torch.tensor([-3.0])
    with torch.no_grad():
        outputs = [module(torch.tensor([[a, b * 1.0]])).item() for a in range(9) for b in range(9)]
    explainer = sf.Explainer(module, domains={0: (0, 8), 1: (0, 8)})
    assert explainer.count(target=(0.5, 2)).value == sum(0.5 <= y <= 2 for y in outputs)
