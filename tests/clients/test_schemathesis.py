import subprocess
import sys
from pathlib import Path

from openapi_spec_validator import validate

from tests.support.harness import serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_the_document_is_valid(puppet):
    validate(puppet.get("/openapi.json").json())


def test_requests_made_from_the_document_get_no_500(puppet_path, tmp_path):
    with serving(puppet_path, "--threads", 1, "--context-length", 512) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", CHECKS, "--phases", "fuzzing", "--seed", "1", "--max-examples", "150"]
        command += ["--suppress-health-check", "all", "--generation-database", "none", "--request-timeout", "60"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert run.returncode == 0, run.stdout + run.stderr
        assert [worker["restarts"] for worker in server.workers()] == [0]
        for route in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"):
            assert f'"route":"{route}","status":200' in server.log, "no request got as far as the model"
