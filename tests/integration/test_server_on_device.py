"""The transformers server on the stand-in device, in bf16, called in verl's order."""

import asyncio
import pickle

import pytest
import torch

from tests.simulation.stand_ins import environment
from tests.support import reference
from tests.support.ranks import on_ranks
from tests.support.tiny_models import load_model, save_gentle_model

PROMPTS = [[5 + row] * (3 + row % 4) for row in range(16)]
SAMPLED = {"top_p": 0.9, "logprobs": True}


def serve_on_rank(student, trained):
    from stand_ins import device

    from tests.integration.test_transformers_server import make_server
    from verl_opd.integration.transformers_rollout.buckets import packed

    weights = load_model(trained).state_dict()
    server = make_server(student, ignore_eos=True, logprobs_mode="raw_logprobs")
    found = {"awake": device.memory["in_use"], "dtype": str(server._model.dtype)}

    async def answer(prompts, **params):
        syncs, device.memory["peak"] = device.counts["syncs"], device.memory["in_use"]
        outputs = await asyncio.gather(*(server.generate(prompt, SAMPLED | params, "id") for prompt in prompts))
        await server._drained()
        return outputs, device.counts["syncs"] - syncs, device.memory["peak"] - found["awake"]

    async def steps():
        await server.sleep()
        await server.wake_up(["weights"])
        sent = {name: packed(weight.to(device.DEVICE)) for name, weight in weights.items()}
        await server.load_weights(pickle.loads(pickle.dumps(sent)))
        down, up = torch.ones(2, server._shape.width), torch.zeros(server._shape.width, 2)
        path = "base_model.model.model.layers.0.self_attn.q_proj"
        await server.load_adapter({f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}, 1.0)
        await server.wake_up(["kv_cache"])
        found["few"], found["many"] = await answer(PROMPTS[:2]), await answer(PROMPTS)
        await server.sleep()
        found["asleep"] = device.memory["in_use"]
        await server.wake_up()
        found["scored"] = await answer(PROMPTS[:2], max_tokens=1, prompt_logprobs=3)
        server._room = found["many"][2] / 2
        found["confined"] = await answer(PROMPTS)

    asyncio.run(steps())
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_gentle_model(tmp_path_factory.mktemp("trained"), 2)


@pytest.fixture(scope="module")
def found(warm, trained, tmp_path_factory):
    student = save_gentle_model(tmp_path_factory.mktemp("student"), 1)
    folder, variables = tmp_path_factory.mktemp("server"), environment.variables(megatron=False, bf16=True)
    return on_ranks(1, warm, serve_on_rank, folder, student, trained, variables=variables)[0]


def test_it_holds_its_weights_in_bf16_and_nothing_while_it_sleeps(found, trained):
    assert found["dtype"] == "torch.bfloat16" and found["asleep"] == 0
    assert found["awake"] == pytest.approx(2 * load_model(trained).num_parameters(), rel=0.01)


@pytest.mark.parametrize("when", ["many", "confined"])
def test_it_samples_from_the_weights_that_were_sent_also_after_a_sleep(found, trained, when):
    model = load_model(trained)
    for prompt, output in zip(PROMPTS, found[when][0], strict=True):
        log_probs = reference.response_logits(model, prompt, output.token_ids).log_softmax(1)
        assert output.log_probs == pytest.approx(log_probs[range(12), output.token_ids].tolist(), abs=0.05)


def test_it_scores_prompts(found, trained):
    for prompt, output in zip(PROMPTS, found["scored"][0], strict=False):
        top = reference.response_logits(load_model(trained), prompt[:1], prompt[1:]).log_softmax(1).topk(3).values
        torch.testing.assert_close(torch.tensor(output.extra_fields["prompt_logprobs"][:-1]), top, atol=0.05, rtol=0)


def test_the_host_waits_as_often_for_16_rows_as_for_2(found):
    print(f"syncs for 12 tokens: {found['many'][1]}")
    assert found["few"][1] == found["many"][1] <= 4 * 12


def test_a_batch_keeps_within_the_servers_share_of_the_card(found):
    print(f"peak bytes: {found['many'][2]} unbounded, {found['confined'][2]} in half of that")
    assert found["many"][2] / 8 < found["confined"][2] <= found["many"][2] / 2
