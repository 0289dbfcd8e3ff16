import json

import pytest

from baton.errors import BatonError
from baton.settings.dump import dump_json, write_dump

SECRET = "hf_notARealToken123"


@pytest.mark.parametrize("engine", ["trtllm", "builtin"])
def test_the_dump_holds_the_settings_and_the_exact_engine_arguments(worker, tmp_path, engine):
    resolved = worker("--dump-config-to", "new/dump.json", engine=engine, file="max_num_tokens: 9")
    write_dump(resolved, {})
    dump = json.loads((tmp_path / "new" / "dump.json").read_text())
    assert dump["engine_args"] == json.loads(json.dumps(resolved.engine_args))
    assert (dump["engine"], dump["endpoint"]) == (engine, "dyn://dynamo.backend.generate")
    assert dump["settings"]["max_num_tokens"] == 9
    assert dump["settings"]["extra_engine_args"] == "engine.yaml"


def test_a_dump_that_cannot_be_written_is_a_clear_error(worker):
    with pytest.raises(BatonError, match=r"--dump-config-to: cannot write \.: Is a directory"):
        write_dump(worker("--dump-config-to", "."), {})


@pytest.mark.parametrize(
    ("flags", "file", "env"),
    [
        ([], f"env_overrides: {{HF_TOKEN: {SECRET}}}", {}),
        ([], f"env_overrides: {{INNOCENT: {SECRET}}}", {"HF_TOKEN": SECRET}),
        ([], f"otlp_traces_endpoint: https://me:{SECRET}@127.0.0.1/v1", {}),
        ([], f"otlp_traces_endpoint: https://127.0.0.1/v1?api_key={SECRET}", {}),
        (["--trtllm.env_overrides.AWS_SECRET_ACCESS_KEY", SECRET], "", {}),
        (["--override-engine-args", json.dumps({"model_kwargs": {"token": SECRET}})], "", {}),
    ],
)
def test_the_engine_gets_a_secret_and_the_dump_does_not(worker, flags, file, env):
    resolved = worker(*flags, file=file, env=env)
    assert SECRET in repr(resolved.engine_args)
    assert SECRET not in dump_json(resolved, env)


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        ([], f'env_overrides: {{HF_TOKEN: "{SECRET}}}'),
        ([], f"env_override: {{HF_TOKEN: {SECRET}}}"),
        (["--override-engine-args", f'{{"token": "{SECRET}"'], ""),
        ([f"--hf-token={SECRET}"], ""),
        (["--hf-token", SECRET], ""),
    ],
)
def test_an_error_does_not_quote_a_secret(refusal, flags, file):
    assert SECRET not in refusal(*flags, file=file)
