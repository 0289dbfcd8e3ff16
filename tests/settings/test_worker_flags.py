import subprocess
import sys
from pathlib import Path

import pytest

from baton.errors import BatonError
from baton.settings.schema.flags import exported, parse, to_argv
from baton.settings.schema.setting import settings_of
from baton.settings.worker import WorkerSettings

LINES = Path(__file__).with_name("dynamo_trtllm_flags.txt").read_text().splitlines()
REFERENCE = dict(line.partition(" ")[::2] for line in LINES if not line.startswith("#"))


def test_every_flag_and_variable_of_dynamo_trtllm_works_or_is_refused_by_name():
    working = {
        flag: setting.env for setting in settings_of(WorkerSettings) for flag in setting.flags
    }
    for flag, variable in REFERENCE.items():
        if flag in working:
            assert not variable or variable in working[flag]
            continue
        with pytest.raises(BatonError, match=rf"^{flag} is not supported: \w"):
            parse(WorkerSettings, [flag, "7"], {})
        with pytest.raises(BatonError, match=rf"^args: {flag[2:]} is not supported"):
            to_argv(WorkerSettings, {flag[2:]: 7})
        if variable:
            with pytest.raises(BatonError, match=rf"^{variable} is not supported"):
                parse(WorkerSettings, [], {variable: "7"})


def test_values_that_ask_for_nothing_pass(worker):
    flags = ["--modality", "text", "--connector", "none", "--no-enable-multimodal"]
    assert worker(*flags, env={"DYN_FPM_TRACE": "0"}) == worker()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--frontend-decoding", "decode images themselves"),
        ("--encode-endpoint dyn://a.b.c", "add --modality multimodal"),
        ("--mm-processor-kwargs [1]", "expected a JSON object"),
        ("--max-file-size-mb 0", "above 0"),
        ("--modality video_diffusion", "not diffusion models"),
        ("--output-modalities text image", "--output-modalities is not supported"),
        ("--load-format gms", "GPU memory service"),
        ("--no-router-kv-events", "set on the frontend"),
        ("--endpoint dyn://a.b", "expected dyn://namespace.component.endpoint"),
        ("--namespace a.b", "only letters"),
        ("--endpoint-types chat,images", "expected chat, completions"),
        ("--device gpu", "expected auto, cpu"),
        ("--logits-processor my.module", "expected package.module:factory"),
        ("--custom-jinja-template gone.jinja", "no file at gone.jinja"),
        ("--tcp-tls-key-path gone.pem", "no file at gone.pem"),
        ("--extra-engine-args gone.yaml", "gone.yaml: cannot read"),
        ('--dyn-structural-tag {"scope":"x"}', "--dyn-structural-tag: .*scope"),
        ("--free-gpu-memory-fraction 90", "above 0 and at most 1"),
        ("--trtllm.max_seq_len", "expected one argument"),
        ("--trtllm.a..b 1", "expected --trtllm.section.key"),
    ],
)
def test_refusals_give_their_reason(worker, flags, message):
    with pytest.raises(BatonError, match=message):
        worker(*flags.split())


def test_multimodal_has_two_spellings_and_the_encode_role_implies_it(worker):
    assert worker("--enable-multimodal") == worker("--modality", "multimodal") != worker()
    assert worker("--disaggregation-mode", "encode").settings.modality == "multimodal"


def test_the_model_is_required(refusal):
    assert "pass --model-path" in refusal(model="", env={"TRTLLM_MODEL": ""})


@pytest.mark.parametrize(
    ("mode", "role", "endpoint"),
    [
        ("prefill", "prefill", "dynamo.prefill.generate"),
        ("decode", "decode", "dynamo.backend.generate"),
        ("encode", "encode", "dynamo.encode.generate"),
        ("prefill_and_decode", "aggregated", "dynamo.backend.generate"),
        ("agg", "aggregated", "dynamo.backend.generate"),
        ("pd", "aggregated", "dynamo.backend.generate"),
    ],
)
def test_roles_register_under_dynamos_names(worker, mode, role, endpoint):
    resolved = worker("--disaggregation-mode", mode)
    assert (resolved.role, resolved.endpoint) == (role, endpoint)


def test_the_namespace_takes_the_operators_suffix_unless_an_endpoint_is_given(worker):
    env = {"DYN_NAMESPACE": "team", "DYN_NAMESPACE_WORKER_SUFFIX": "v2"}
    assert worker(env=env).endpoint == "team-v2.backend.generate"
    explicit = worker("--endpoint", "dyn://a.b.c", env=env)
    assert (explicit.endpoint, explicit.settings.namespace) == ("a.b.c", "a")


@pytest.mark.parametrize(
    ("env", "backend"),
    [
        ({"ETCD_ENDPOINTS": ""}, "file"),
        ({"ETCD_ENDPOINTS": "http://127.0.0.1:2379"}, "etcd"),
        ({"DYN_PARENT_DGD_K8S_NAME": "graph"}, "kubernetes"),
        ({"ETCD_ENDPOINTS": "x", "DYN_DISCOVERY_BACKEND": "kubernetes"}, "kubernetes"),
    ],
)
def test_a_worker_joins_the_cluster_that_its_environment_names(worker, env, backend):
    assert worker(env=env).settings.discovery_backend == backend


def test_the_trtllm_variables_reach_the_engine(worker):
    cases = {
        "TRTLLM_MODEL": ("model", "from/env"),
        "TRTLLM_TOKENIZER": ("tokenizer", "other"),
        "TRTLLM_MAX_BATCH_SIZE": ("max_batch_size", 3),
        "TRTLLM_MAX_NUM_TOKENS": ("max_num_tokens", 400),
        "TRTLLM_MAX_SEQ_LEN": ("max_seq_len", 500),
        "TRTLLM_TP_SIZE": ("tensor_parallel_size", 4),
        "TRTLLM_PP_SIZE": ("pipeline_parallel_size", 5),
        "TRTLLM_TRUST_REMOTE_CODE": ("trust_remote_code", True),
    }
    env = {variable: str(value) for variable, (_, value) in cases.items()}
    env["TRTLLM_KV_CACHE_FREE_GPU_MEMORY_FRACTION"] = "0.4"
    args = worker(model="", env=env).engine_args
    assert {key: args[key] for key, _ in cases.values()} == dict(cases.values())
    assert args["kv_cache_config"]["free_gpu_memory_fraction"] == 0.4


def test_a_beam_width_is_read_but_the_engine_gets_one(worker):
    resolved = worker(env={"TRTLLM_MAX_BEAM_WIDTH": "2"})
    assert (resolved.settings.max_beam_width, resolved.engine_args["max_beam_width"]) == (2, 1)


def test_the_combined_publishing_flag_sets_both_and_beats_the_environment():
    flags = ["--no-publish-events-and-metrics", "--publish-metrics"]
    settings = parse(WorkerSettings, flags, {"DYN_TRTLLM_PUBLISH_KV_EVENTS": "1"})
    assert (settings.publish_kv_events, settings.publish_metrics) == (False, True)


def test_json_flags(worker, tmp_path):
    (tmp_path / "probe.json").write_text('{"token_ids": [5]}', encoding="utf-8-sig")
    settings = worker("--health-check-payload", "@probe.json", "--dyn-structural-tag").settings
    assert settings.health_check_payload == {"token_ids": [5]}
    assert settings.dyn_structural_tag["scope"] == "always"
    assert worker("--dyn-structural-tag", "false").settings.dyn_structural_tag is None


def test_flags_that_the_runtime_reads_become_its_variables(worker):
    assert exported(worker("--engine-request-limit", "9", "--tcp-tls-insecure").settings) == {
        "DYN_FPM_TRACE": "false",
        "DYN_ENGINE_REQUEST_LIMIT": "9",
        "DYN_TCP_TLS_INSECURE": "true",
        "DYN_RESPONSE_PLANE": "tcp",
        "DYN_LOGGING_JSONL": "false",
    }


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ("--migration-limit 3", {}, "baton.frontend --migration-limit 3"),
        (
            "--disaggregation-strategy decode_first --next-endpoint dyn://dynamo.next.generate",
            {},
            "decode_first and --next-endpoint dynamo.next.generate became today's routing",
        ),
        ("--next-endpoint dyn://other.next.generate", {}, "move both workers into one"),
        ("--kv-transfer-timeout-seconds 5", {}, "An aggregated worker moves no KV cache"),
        ("--disaggregation-mode prefill --kv-lease-seconds 5", {}, "no effect on TensorRT-LLM"),
        ("--max-beam-width 2", {}, "lets no request ask for beam search"),
        ("--dyn-structural-tag", {}, "needs --guided-decoding-backend xgrammar"),
        ("--namespace a", {"DYN_ENDPOINT": "dyn://b.c.d"}, "overrules the namespace 'a'"),
        ("--namespace dynamo --endpoint dyn://b.c.d", {}, "overrules the namespace 'dynamo'"),
        ("", {"DYN_TRTLLM_MAX_BATCH": "1"}, "did you mean 'DYN_TRTLLM_MAX_BATCH_SIZE'"),
        ("", {"TRTLLM_MAX_SEQLEN": "1", "TRTLLM_ENABLE_PDL": "1"}, "'TRTLLM_MAX_SEQ_LEN'"),
        ("", {"DYN_ROUTER_MODE": "kv"}, "routing is set on the frontend"),
    ],
)
def test_what_has_no_effect_gets_one_line(worker, flags, env, words):
    (notice,) = worker(*flags.split(), env=env).notices
    assert words in notice


def test_resolving_imports_no_heavy_package():
    code = (
        "import sys; from baton.settings import dump, resolve;"
        "resolve.resolve(['--model', 'm', '--engine', 'builtin'], {});"
        "print(sorted({'torch', 'transformers', 'dynamo', 'tensorrt_llm'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[]\n"
