"""Where the tests that start graphs are, as prefixes of their ids."""

SERVING = (
    "tests/e2e/",
    "tests/chaos/",
    "tests/bench/serving/test_command.py",
    "tests/doctor/test_trtllm_",
    "tests/render/test_pods.py",
    "tests/render/test_slurm.py",
    "tests/render/test_spanning.py",
)
CLIENTS = "tests/e2e/clients/"
# These of them check answers on graphs that they share. They strike no fault and race no deadline.
ANSWERING = (
    CLIENTS,
    "tests/e2e/gateway/test_fields.py",
    "tests/e2e/gateway/test_generate.py",
    "tests/e2e/gateway/test_kserve.py",
    "tests/e2e/gateway/test_passing.py",
    "tests/e2e/test_answers.py",
    "tests/e2e/test_api.py",
    "tests/e2e/test_guided.py",
    "tests/e2e/test_parity.py",
    "tests/e2e/test_parsers.py",
    "tests/e2e/test_prompt_logprobs.py",
    "tests/e2e/test_request_logs.py",
    "tests/e2e/test_serving.py",
    "tests/e2e/test_verify.py",
)
