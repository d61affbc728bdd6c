"""The costs of a step at the 27B's shapes, against the file's own sizes and the table in the docs."""

import math

import pytest

from benchmarks import cuda_costs
from benchmarks.cuda_costs import Step, costs_by_kernel
from engine.files import ModelFile
from engine.models.model import Model
from tests.emulator import ROOT
from tests.support.qwen import write_qwen
from tests.support.stand_ins import QWEN36_27B


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(ModelFile(QWEN36_27B.write(tmp_path_factory.mktemp("header"), header_only=True)))


def totals(model, step):
    costs = [cost for costs in costs_by_kernel(model, step).values() for cost in costs]
    return sum(cost.nbytes for cost in costs), sum(cost.int8_operations for cost in costs)


def test_one_row_costs_the_weights_and_the_state_and_little_else(model):
    tensors = [tensor for name, tensor in model.file.tensors.items() if name != "token_embd.weight"]
    weights = sum(math.prod(each.shape) for each in tensors if not each.type.is_float)
    nbytes, operations = totals(model, Step(1, 1))
    assert nbytes == pytest.approx(sum(each.nbytes for each in tensors) + 2 * model.recurrent_bytes, rel=0.005)
    assert operations == 2 * (weights + math.prod(model.file.tensors["output.weight"].shape))  # It has two terms.
    assert totals(model, Step(1, 1, 640))[0] - nbytes == 10 * model.page_bytes


def test_more_streams_reach_more_experts(tmp_path):
    model = Model(ModelFile(write_qwen(tmp_path / "experts.gguf", "qwen35moe", weight_type="Q8_0")))
    one, many = (costs_by_kernel(model, Step(streams, 1))["expert_product"][0] for streams in (1, 16))
    assert many.int8_operations == 16 * one.int8_operations and one.nbytes < many.nbytes < 16 * one.nbytes


def test_the_docs_have_the_present_table(model, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["cuda_costs", str(model.file.path)])
    cuda_costs.main()
    assert capsys.readouterr().out in (ROOT / "docs/cuda.md").read_text()
