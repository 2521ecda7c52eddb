"""The loss is fused in a user's own module, if its code does nothing else with the logits."""

import collections
import copy
import runpy

import pytest
import torch
from integrations.patching.models import assert_same, gradients, ops_of, twins
from torch import nn
from torch.nn import functional as F

import torch_tileops as tileops
from examples.train_gpt import GPT

CLASSES = 40
Result = collections.namedtuple("Result", ["loss", "logits"])


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, CLASSES)
        self.parts = nn.ModuleDict({"head": self.head})
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=3)
        self.temperature, self.gain = 0.5, nn.Parameter(torch.tensor(2.0))


def branching(self, x, targets=None):
    x = self.body(x)
    if targets is not None:
        logits = self.head(x)
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=3)
    else:
        logits, loss = x, None
        logits = self.head(x[:, [-1], :])
    return logits, loss


def with_a_criterion(self, x, targets):
    x = self.body(x)
    x = self.parts.head(x)
    samples, length, _ = x.shape
    return {"loss": self.criterion(x.reshape(samples * length, -1), targets.flatten()), "logits": x}


def shifted_and_capped(self, x, targets):
    logits = 3 * torch.tanh(self.head(self.body(x)).float() / self.temperature)
    criterion = nn.CrossEntropyLoss(reduction="none")
    losses = criterion(logits[:, :-1].contiguous().flatten(end_dim=1), targets[:, 1:].flatten())
    return Result((losses * torch.arange(len(losses), device=x.device)).mean(), logits)


def masked(self, x, targets):
    self.calls = 1
    return nn.CrossEntropyLoss()(self.head(self.body(x))[targets > 9], targets[targets > 9])


def stored(self, x, targets):
    logits = self.head(self.body(x))
    self.last = logits
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def with_accuracy(self, x, targets):
    logits = self.head(self.body(x))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), logits.amax(-1)


def nested(self, x, targets):
    logits = self.head(self.body(x))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), {"logits": logits}


def in_a_closure(self, x, targets):
    def peek():
        return torch.is_tensor(logits)

    logits = self.head(self.body(x))
    return peek() * F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def under_another_context(self, x, targets):
    logits = self.head(self.body(x))
    with torch.autocast("cpu", enabled=False):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def with_a_learned_scale(self, x, targets):
    logits = self.head(self.body(x)) * self.gain.exp()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def with_fewer_classes(self, x, targets):
    return F.cross_entropy(self.head(self.body(x))[..., :30].flatten(0, 1), targets.flatten() % 30)


def passing_itself_on(self, x, targets):
    x = x * isinstance(self, nn.Module)
    return F.cross_entropy(self.head(self.body(x)).flatten(0, 1), targets.flatten())


def without_a_head(self, x, targets):
    logits = self.body(x) @ self.head.weight.T
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


FUSED = branching, with_a_criterion, shifted_and_capped, masked
LEFT = {
    **dict.fromkeys((stored, with_accuracy, nested, in_a_closure), "does more with the logits"),
    **dict.fromkeys((under_another_context, with_a_learned_scale, with_fewer_classes), "does more"),
    passing_itself_on: "passes self on",
    without_a_head: "does more with the logits",
}


def model_of(forward):
    return type("Model", (Base,), {"forward": forward, "__module__": __name__})()


def inputs(device="cpu"):
    return torch.randn(3, 7, 8).to(device), torch.randint(CLASSES, (3, 7)).to(device)


def results(model, *args):
    """What it returns, and the gradients of all that."""
    model.zero_grad()
    leaves, structure = torch.utils._pytree.tree_flatten(model(*args))
    sum(leaf.sin().sum() for leaf in leaves).backward()
    return {f"{structure} {i}": leaf for i, leaf in enumerate(leaves)} | gradients(model)


@pytest.mark.parametrize("forward", FUSED)
def test_results_and_gradients_are_the_originals(forward):
    (model, patched), args = twins(model_of(forward)), inputs()
    assert tileops.patch(patched).replaced[""] == "linear_cross_entropy"
    assert_same(results(patched, *args), results(model, *args))
    assert ops_of(patched, *args) == {"linear_cross_entropy"}
    assert hasattr(patched, "calls") == hasattr(model, "calls")
    assert not ops_of(patched.eval(), *args)


@pytest.mark.filterwarnings("ignore:tileops.patch replaced nothing")
@pytest.mark.parametrize("forward", LEFT)
def test_other_code_is_left_and_the_report_says_why(forward):
    report = tileops.patch(model_of(forward))
    assert not report.replaced and LEFT[forward] in report.left[""]


@pytest.mark.filterwarnings("ignore:tileops.patch replaced nothing")
def test_the_report_names_the_line_and_any_other_obstacle():
    line = stored.__code__.co_firstlineno + 2
    assert tileops.patch(model_of(stored)).left[""].startswith(f"line {line} ")
    assert "keep_logits" in tileops.patch(model_of(branching), keep_logits=True).left[""]
    classifier = model_of(branching)
    classifier.head = nn.Linear(16, 8)
    assert "nothing is gained" in tileops.patch(classifier).left[""]
    namespace = {"F": F, "__name__": __name__}
    exec("def forward(self, x, y): return F.cross_entropy(self.head(x), y)", namespace)
    assert "source" in tileops.patch(model_of(namespace["forward"])).left[""]


@pytest.mark.filterwarnings("ignore:tileops.patch replaced nothing")
def test_a_source_that_was_edited_since_its_import_is_not_trusted(tmp_path):
    path = tmp_path / "model.py"
    code = "def forward(self, x, y):\n z = self.head(x)\n {}\n return F.cross_entropy(z, y)\n"
    path.write_text(code.format("self.last = z"))
    forward = runpy.run_path(path, {"F": F})["forward"]
    path.write_text(code.format("pass"))
    assert "not that of the code that runs" in tileops.patch(model_of(forward)).left[""]


def test_returned_logits_wait_and_outlive_the_optimizers_step():
    (model, patched), args = twins(model_of(branching)), inputs()
    logits, loss = patched(*args)
    loss.backward()
    torch.optim.SGD(patched.parameters(), 1).step()
    assert logits._value is None
    torch.testing.assert_close(logits, model(*args)[0])
    assert type(patched(args[0])[0]) is torch.Tensor


def changing_the_hidden_state(self, x, targets):
    x = self.body(x)
    logits = self.head(x)
    x.zero_()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def test_the_heads_input_may_change_before_the_loss():
    (model, patched), args = twins(model_of(changing_the_hidden_state)), inputs()
    torch.testing.assert_close(patched(*args), model(*args))
    assert ops_of(patched, *args) == {"linear_cross_entropy"}


def doubling(module):
    module.register_forward_pre_hook(lambda _, args: (torch.Tensor.mul(args[0], 2), *args[1:]))


CHANGES = {
    "a hook on the head": lambda model: doubling(model.head),
    "a hook on the criterion": lambda model: doubling(model.criterion),
    "another criterion": lambda model: setattr(model, "criterion", nn.MultiMarginLoss()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_changes_after_the_patch_is_called(change):
    (model, patched), args = twins(model_of(with_a_criterion)), inputs()
    for each in (model, patched):
        CHANGES[change](each)
    assert_same(results(patched, *args), results(model, *args))
    assert not ops_of(patched, *args)


def test_a_transform_gets_the_originals_results():
    (model, patched), (x, targets) = twins(model_of(branching)), inputs()
    mapped = [torch.vmap(each)(x[:, None], targets[:, None]) for each in (patched, model)]
    torch.testing.assert_close(*mapped)


def test_the_example_gpt_is_served_as_accurately_as_eager(device):
    model, patched = twins(GPT(1001, 16, 32, 1).to(device))
    args = torch.randint(1001, (2, 4, 16)).to(device)
    exact = results(copy.deepcopy(model).double(), *args)
    assert ops_of(patched, *args) >= {"layer_norm", "linear_cross_entropy"}
    with torch.autocast(device, torch.bfloat16):
        actual, expected = results(patched, *args), results(model, *args)
    for name, wanted in exact.items():
        ours, eagers = ((x[name] - wanted).norm() for x in (actual, expected))
        assert ours <= 2 * eagers + torch.finfo(torch.bfloat16).eps * wanted.norm(), name


@pytest.mark.parametrize("name", ["example", "branching", "with_a_criterion"])
def test_a_model_compiles_into_one_graph(name):
    torch.compiler.reset()
    model = GPT(64, 4, 32, 0) if name == "example" else model_of(globals()[name])
    args = torch.randint(64, (2, 3, 4)).unbind() if name == "example" else inputs()
    (model, patched), graphs = twins(model), []
    patched.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same(results(patched, *args), results(model, *args))
    assert ("linear_cross_entropy" in graphs[0].code) == (name == "example")
