"""The transformers rollout server, against one sequence at a time without a cache."""

import asyncio
import pickle
from collections import Counter

import pytest
import torch
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from tests.support import reference
from tests.support.tiny_models import CHAT_STOP, load_model, prompt_ids, save_moe_model
from verl_opd.integration.transformers_rollout.buckets import packed
from verl_opd.integration.transformers_rollout.decoding import decodes_exactly
from verl_opd.integration.transformers_rollout.sampling import Sampling
from verl_opd.integration.transformers_rollout.server import TransformersServer


def make_server(folder, dtype="float32", **options):
    config = RolloutConfig(name="transformers", dtype=dtype, prompt_length=32, response_length=12, **options)
    return TransformersServer(config, HFModelConfig(path=folder), 0, "cpu")


def generate(server, prompts, **params):
    async def all_at_once():
        return await asyncio.gather(*(server.generate(prompt, params, "id") for prompt in prompts))

    return asyncio.run(all_at_once())


def test_a_batch_of_unequal_prompts_decodes_like_each_alone(tiny):
    server, model, prompts = (
        make_server(tiny.student),
        load_model(tiny.student),
        [prompt_ids(text) for text in tiny.prompts],
    )
    widths, stops = [], [CHAT_STOP, *range(20, 30)]
    server._model.register_forward_pre_hook(
        lambda _, args, kwargs: widths.append(kwargs["input_ids"].shape), with_kwargs=True
    )
    outputs = generate(server, prompts, temperature=0, stop_token_ids=stops[1:])
    assert [output.token_ids for output in outputs] == [
        reference.greedy(model, prompt, 12, stops) for prompt in prompts
    ]
    assert len({len(output.token_ids) for output in outputs}) > 2
    assert widths[0][0] == 8 and {width for _, width in widths[1:]} == {1} and widths[-1][0] < 8


def test_requests_that_come_one_by_one_share_a_batch(tiny, monkeypatch):
    server, prompts, rows = make_server(tiny.student), [prompt_ids(text) for text in tiny.prompts], []
    server._model.register_forward_pre_hook(lambda _, a, given: rows.append(len(given["input_ids"])), with_kwargs=True)
    sleep, requests = asyncio.sleep, []

    async def one_more_comes(seconds):
        if prompts:
            requests.append(asyncio.create_task(server.generate(prompts.pop(), {"max_tokens": 1}, "id")))
        await sleep(0)

    async def run():
        await one_more_comes(0)
        for request in requests:
            await request

    monkeypatch.setattr(asyncio, "sleep", one_more_comes)
    asyncio.run(run())
    assert rows == [8]


@pytest.mark.parametrize(("mode", "temperature"), [("processed_logprobs", 0.7), ("raw_logprobs", 1.0)])
def test_log_probs_follow_logprobs_mode(tiny, mode, temperature):
    prompt = prompt_ids(tiny.prompts[0])
    (output,) = generate(make_server(tiny.student, logprobs_mode=mode), [prompt], temperature=0.7, logprobs=True)
    log_probs = (
        reference.response_logits(load_model(tiny.student), prompt, output.token_ids) / temperature
    ).log_softmax(1)
    assert output.log_probs == pytest.approx(log_probs[range(len(log_probs)), output.token_ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("cut", [{"top_p": 0.5}, {"top_k": 3}, {"min_p": 0.3}])
def test_tempered_log_probs_are_from_before_the_cut(cut):
    probs, generator = torch.tensor([0.3, 0.25, 0.2, 0.05, 0.05, 0.05, 0.05, 0.05]), torch.Generator().manual_seed(0)
    sampling = Sampling(temperature=0.5, logprobs_mode="tempered_logprobs", **cut)
    drawn = dict(sampling.draw(0.5 * probs.log().expand(60, -1), [], [generator] * 60))
    assert drawn == pytest.approx({token: probs[token].log().item() for token in range(2 if "top_p" in cut else 3)})


def test_seeds_repeat_a_run_but_not_a_sample(tiny):
    prompts = [prompt_ids(tiny.prompts[0])] * 3 + [prompt_ids(tiny.prompts[1])]

    def sampled(prompts, **options):
        return sorted(tuple(output.token_ids) for output in generate(make_server(tiny.student, **options), prompts))

    first = sampled(prompts)
    assert len(set(first)) == 4 and first == sampled(prompts[::-1], max_num_seqs=1) != sampled(prompts, seed=7)
    assert len({tuple(output.token_ids) for output in generate(make_server(tiny.student), prompts[:3], seed=5)}) == 1


def test_an_episodes_answer_depends_on_neither_its_server_nor_its_turn(tiny):
    def answers(replica, episodes):
        server, prompts = make_server(tiny.student), [prompt_ids(tiny.prompts[0])]
        server._replica_rank = replica
        return [tuple(generate(server, prompts, episode=(1, 0, 0, each))[0].token_ids) for each in episodes]

    first = answers(0, [0, 1, 1])
    assert len(set(first)) == 3 and answers(1, [1, 0]) == first[1::-1]


def test_length_limits(tiny):
    server = make_server(tiny.student, ignore_eos=True, max_model_len=46)
    lengths = [len(output.token_ids) for output in generate(server, [[5] * 3, [5] * 40])]
    assert lengths == [12, 4] and len(generate(server, [[5] * 40], max_tokens=30)[0].token_ids) == 6
    with pytest.raises(ValueError, match="no room"):
        generate(server, [[5] * 46])
    with pytest.raises(TypeError, match="typical_p"):
        generate(server, [[5]], typical_p=0.1)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(top_k=2), [0.625, 0.375, 0, 0]),
        (Sampling(top_p=0.85), [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
        (Sampling(temperature=0.5), [x / 0.365 for x in (0.25, 0.09, 0.0225, 0.0025)]),
        (Sampling(repetition_penalty=2.0), [x / 0.75 for x in (0.25, 0.3, 0.15, 0.05)]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_that_are_reported(sampling, expected):
    generator, logits = torch.Generator().manual_seed(0), torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    draws = Counter(sampling.draw(logits.expand(2000, -1), [[0]] * 2000, [generator] * 2000))
    assert len(draws) == sum(share > 0 for share in expected)
    for (token, log_prob), count in draws.items():
        assert torch.tensor(log_prob).exp() == pytest.approx(expected[token], abs=1e-5)
        assert count / 2000 == pytest.approx(expected[token], abs=0.035)


def test_abort_returns_what_there_is_and_new_weights_take_over_on_resume(tiny):
    server, prompt, params = (
        make_server(tiny.student, ignore_eos=True),
        [5, 6, 7],
        {"temperature": 0, "max_tokens": 200},
    )
    other = load_model(tiny.tied_student)

    async def interrupted():
        loop, begun = asyncio.get_running_loop(), asyncio.Event()
        hook = server._model.register_forward_hook(lambda *_: loop.call_soon_threadsafe(begun.set) and None)
        running = asyncio.create_task(server.generate(prompt, params, "a"))
        await begun.wait()
        await server.abort_all_requests()
        hook.remove()
        waiting = asyncio.create_task(server.generate(prompt, params | {"max_tokens": 5}, "b"))
        await server.load_weights(other.state_dict())
        await server.set_version(3)
        await server.resume_generation()
        outputs = await running, await waiting
        await server.abort_all_requests(reject_request=True)
        return *outputs, await server.generate(prompt, params, "c")

    aborted, resumed, rejected = asyncio.run(interrupted())
    assert aborted.stop_reason == "aborted" and 0 < len(aborted.token_ids) < 200
    assert aborted.token_ids == reference.greedy(load_model(tiny.student), prompt, len(aborted.token_ids), [])
    assert resumed.token_ids == reference.greedy(other, prompt, 5, []) and resumed.extra_fields["global_steps"] == 3
    assert (rejected.stop_reason, rejected.token_ids) == ("aborted", [])


def test_experts_that_arrive_one_by_one_take_over(tiny, tmp_path):
    server, other = make_server(tiny.moe_student, ignore_eos=True), load_model(save_moe_model(tmp_path, seed=1))
    asyncio.run(server.load_weights(dict(unfuse_moe_params(other.state_dict().items()))))
    torch.testing.assert_close(server._model.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_rows_are_drawn_as_torch_multinomial_draws_each_alone():
    logits = torch.randn(6, 500, generator=torch.Generator().manual_seed(0))
    ours, alone = ([torch.Generator().manual_seed(row) for row in range(6)] for _ in range(2))
    for _ in range(5):
        expected = [
            int(torch.multinomial(row.softmax(0), 1, generator=generator))
            for row, generator in zip(logits, alone, strict=True)
        ]
        assert [token for token, _ in Sampling().draw(logits, [], ours)] == expected
    with pytest.raises(RuntimeError, match="nan or inf"):
        Sampling().draw(logits.index_fill(0, torch.tensor(2), torch.nan), [], ours)


def test_requests_with_other_settings_share_a_batch(tiny):
    prompts = [prompt_ids(text) for text in tiny.prompts[:4]]
    settings = [{"temperature": 0}, {"top_p": 0.8}, {"repetition_penalty": 3.0}, {"repetition_penalty": 3.0}]

    async def answers(server):
        outputs = await asyncio.gather(*map(server.generate, prompts, settings, "abcd"))
        return [output.token_ids for output in outputs]

    assert asyncio.run(answers(make_server(tiny.student))) == asyncio.run(
        answers(make_server(tiny.student, max_num_seqs=1))
    )


def test_a_request_waits_from_sleep_until_the_cache_is_woken(tiny):
    server, prompt, other = make_server(tiny.student, ignore_eos=True), [5, 6, 7], load_model(tiny.tied_student)

    async def in_verls_order():
        begun = asyncio.create_task(server.generate(prompt, {"temperature": 0}, "a"))
        await asyncio.sleep(0)
        await server.sleep()
        early = asyncio.create_task(server.generate(prompt, {"temperature": 0}, "b"))
        await server.wake_up(["weights"])
        await server.load_weights(other.state_dict())
        await server.set_version(1)
        assert begun.done() and not server._waiting
        await server.wake_up(["kv_cache"])
        return await begun, await early

    begun, early = asyncio.run(in_verls_order())
    assert begun.token_ids == reference.greedy(load_model(tiny.student), prompt, 12, [])
    assert early.token_ids == reference.greedy(other, prompt, 12, []) and early.extra_fields["global_steps"] == 1


def test_in_bf16_an_adapter_too_small_for_the_weights_still_acts(tiny):
    server, path = make_server(tiny.student, "bfloat16"), "model.layers.0.mlp.up_proj"
    layer = server._model.get_submodule(path)
    layer.weight.fill_(1)
    down, up = torch.eye(1, layer.in_features), torch.ones(layer.out_features, 1)
    adapter = {f"base_model.model.{path}.lora_A.weight": down, f"base_model.model.{path}.lora_B.weight": up}
    for scale in (1.0, 2**-10):  # the second replaces the first, and 1 + 2**-10 is 1 in bf16
        asyncio.run(server.load_adapter(adapter, scale))
    inputs = (down - down.roll(1)).bfloat16()
    assert layer(inputs).unique().tolist() == [2**-10]


def test_in_bf16_a_slightly_wrong_cache_is_noticed(tiny):
    model = load_model(tiny.student).bfloat16().eval().requires_grad_(False)
    weights = {name: weight.data_ptr() for name, weight in model.state_dict().items()}
    assert decodes_exactly(model)
    model.model.norm.register_forward_hook(lambda _, __, output: output * (1.005 if output.shape[1] == 1 else 1))
    assert not decodes_exactly(model)
    assert weights == {name: weight.data_ptr() for name, weight in model.state_dict().items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_weight_arrives_as_it_was_when_it_was_packed(dtype):
    weight = torch.randn(3, 5).to(dtype).T
    expected, parcel = weight.clone(), packed(weight)
    weight.zero_()
    torch.testing.assert_close(pickle.loads(pickle.dumps(parcel)), expected, atol=0, rtol=0)
