"""The models of one weight type, and the tokens and steps with which they are timed."""

from dataclasses import replace

import pytest

from api.client.connection import Client
from api.client.measure import ORDINARY, Traffic
from benchmarks.models import WEIGHT_TYPES, dense_of, experts_of
from benchmarks.trials import step_speed
from engine.files import ModelFile
from engine.files.blocks import F32, Q4_K
from engine.units import MIB
from testkit.server import eventually, serve


@pytest.mark.parametrize("model_of", [dense_of, experts_of])
@pytest.mark.parametrize("weight_type", WEIGHT_TYPES, ids=lambda each: each.name)
def test_a_model_is_mostly_feed_forward_matrices_of_its_type_and_outgrows_any_cache(model_of, weight_type):
    tensors = model_of(weight_type).tensors()
    assert {each.type for each in tensors} == {weight_type, F32}
    ffn_bytes = sum(each.nbytes for each in tensors if "ffn" in each.name and each.type is weight_type)
    assert ffn_bytes >= max(192 * MIB, 0.9 * sum(each.nbytes for each in tensors))


@pytest.mark.slow
def test_experts_are_timed_on_tokens_that_do_not_repeat_and_on_whole_steps(tmp_path, tiny_model):
    model = experts_of(Q4_K)
    path = replace(model, blueprint=replace(model.blueprint, layers=1, width=256, ffn=256, experts=8)).write(tmp_path)
    traffic = Traffic.fair_for(ModelFile(path))
    assert Traffic.fair_for(ModelFile(tiny_model)) == ORDINARY
    with serve(path, "--threads=1") as server, Client(server.url) as client:
        prompt = traffic.prompt(client, 64)
        assert len(set(prompt)) > 50
        body = {"prompt": prompt, "n_predict": 64, "ignore_eos": True, "return_tokens": True, **traffic.sampling}
        assert len(set(server.http.post("/completion", json=body).json()["tokens"])) > 50

        def prefilled():
            return [each["prompt_tokens"] - each["cached_tokens"] for each in server.trace("summary")]

        assert step_speed(client, 4, 3, traffic) > 0
        eventually(lambda: prefilled() == [64, 4, 4, 4])
